"""Every threshold that decides how fast something runs, each with its reason. None changes what is computed.

Facts about the machine are in `Target`, and the cost model's coefficients in `compiler/records/cost_model.py`.
"""

from __future__ import annotations

# Calls
ELEMENTS_TO_RELEASE_GIL = 4096  # below this, taking the GIL back can cost more than the work
NANOSECONDS_BETWEEN_SIGNALS = 100_000_000  # how long Ctrl-C may wait in a compiled loop

# Compiling. Work is counted in the elements that calls touch.
SMALL_WORK = 1 << 19  # of a first call, on which light code loses far less time than optimizing it would take
TERMS_FOR_AN_ELEMENT = 16  # of a sum, which mostly come a vector at a time
SHORT_PROGRAM = 4  # computations, which the background optimizes in about a tenth of a second
SMALL_WORK_OF_A_LONG_PROGRAM = 1 << 15  # since that would run light code for long if it came again
WORK_TO_OPTIMIZE = 1 << 21  # in the background, after about a hundredth of a second in light code
WORK_OF_A_KERNEL_CALL = 1024  # so that many calls on tiny arrays count too
NANOSECONDS_OF_WORK = 32  # so that light code never runs for much longer than optimizing a kernel takes
WORK_BETWEEN_POLLS = 1 << 14  # of a compiled loop
NESTS_BEFORE_COMPARING = 3  # of a program; so few seldom repeat, and describing one takes a tenth of lowering it
SECONDS_TO_YIELD_THE_GIL = 5e-5  # to a thread that compiles, which asks for it some thirty times for a kernel
LONGEST_OPTIMIZED_GLUE = 200_000  # characters; allocating registers well takes more than linear time


# Prefetching. An operand is prefetched once it outgrows so many of a core's own caches.
CACHES_TO_PREFETCH = 2
CACHES_TO_PREFETCH_SINGLE_LINES = 16  # out-of-order execution alone keeps enough single lines in flight
CACHES_TO_PREFETCH_IN_ORDER = 8  # the hardware follows rows in order, until the gathers crowd them out
SHORT_ROW_BYTES = 128  # up to this, the test for a prefetch shows beside the work on a row
BAND_SAMPLES, BAND_SAMPLE_GAP = 48, 251  # far enough apart that one long, sorted row does not pass for a band
FAR_JUMPS_OF_NO_BAND = 3  # among those samples; the few links that leave a community take most of its time
ALWAYS_PREFETCH = False  # lets small inputs reach the prefetching code, for checking it
MOST_GATHERED_BYTES = 64 << 20  # beyond which each lane misses the page tables too, and scalar loads overlap better

# Streaming and realigning
SHARE_OF_SHARED_CACHE = 3 / 8  # what a kernel can count on, of a last-level cache that others use too
BAND_BYTES = 8192  # of rows that are put together before they are streamed, well within the nearest cache
CACHES_TO_REALIGN_EAGERLY = 1.0  # of the shared cache; each thread makes its own copy of an operand that fits it
GATHERS_TO_REALIGN_A_LINE = 2  # a gather saves one line, and the copy moves each line twice
GATHERS_TO_REALIGN_A_CACHED_LINE = 10  # by each thread, as measured, where the shared cache holds the operand
MOST_REALIGNED_BYTES = 256 << 20  # so that the copy never doubles a job's memory


# The system reports a whole cache, also to a guest that has two of its sixty cores. No core counts on more than these.
MOST_CACHE_BYTES = 128 << 10, 2 << 20, 32 << 20


# Sorting
FEWEST_FOR_NATIVE = 2048  # entries; below this NumPy is quick enough, and nothing has to be compiled
MOST_DIGIT_BITS = 11  # with more buckets, the lines that they are filling no longer stay in the cache
SORT_BUCKET_BITS = 10  # a bucket has about 2**9 words, which stay in the nearest cache with their counts
SHORTEST_STRETCH = 1024  # keys that are sorted apart from the rest; fewer do not repay clearing a digit's counts
LONGEST_SORTED_BUCKET = 1 << 16  # words, which with their copy stay in a core's own cache from pass to pass
LONGEST_COUNTING_SORT = 1 << 18  # keys; the places of more are scattered over more than the caches hold
MOST_TASKS_TO_COUNT = 2  # one thread's counting sort takes under half the time of its radix sort
MOST_TOP_BITS = 9  # of the digit that partitions, each of whose buckets is a page being filled
LONGEST_INSERTION_SORT = 12  # words; with more, a pass by a digit spares more mispredictions than it costs
SPLICED_ROWS_AHEAD = 8  # of a selection, whose rows are short and far apart
MOST_SORT_TASKS = 16  # each has a histogram, and those are added up by one thread
SORT_CYCLES = 1  # for an entry in a pass, set low because each pass moves the words from core to core


# A scatter of shorter rows adds them in place. Sorting their ids first is 3 to 4 times slower for single values, and
# breaks even at this length: 1.8 times slower if the result fits in the cache, and 1.7 times faster if it does not.
ROW_BYTES_TO_GROUP = 128
ROW_BYTES_TO_SORT_EDGES = 64  # in all the scatters along them, since edges mostly come again, or serve several layers
ROW_BYTES_TO_TRANSPOSE = 256  # in all the scatters along a pattern; a scatter takes two or three times an SpMM's time
LARGEST_FUSED_WEIGHT = 1 << 16  # elements; beside a larger product, the elementwise work around it hardly shows
FEWEST_IN_A_FUSED_PRODUCT = 1 << 15  # elements of its result, on which a few passes take as long as a call
MOST_TILE_PADDING = 2.0  # places for each entry; a place in a tile takes about half the time of an entry in a row
FEWEST_TILED_ENTRIES = 1 << 14  # with fewer, the copies into tiles and the second program do not pay
MOST_NEW_PRELUDES = 3  # of ids that have come once, which serves the layers of one step
MOST_KEPT_PRELUDES = 256  # of ids that have come again, such as those of each relation in a graph
BYTES_OF_KEPT_PRELUDES = 256 << 20  # or a few times the largest of late
BYTES_TO_COMPARE_ON_THREADS = 1 << 16  # below this, a call of the routine takes as long as copying the bytes
MOST_LARGE_NEIGHBOUR_MAPS = 16  # that are kept, however large, for the several stencils of one network or solver
NEIGHBOUR_BLOCK = 1024  # cells, whose rows stay in a core's cache while each place of a window adds to them
PROBES_AT_ONCE = 1 << 17  # of a neighbour search; they repay a few calls of NumPy, and stay in the cache
USUAL_ROW_ELEMENTS = 64  # of a dimension whose size a kernel is not compiled for


# Clustering
CLUSTER_WINDOW = 128  # nodes that attract their neighbours; more serve the nearest cache worse, and fewer the next
MOST_CLUSTER_LINKS = 255  # to the window, beyond which a node is no more urgent, so that the queue has few buckets
FEWEST_CLUSTERED = 4096  # rows and columns; the tuner leaves a smaller matrix, such as a layer's weights, in its order
LEAST_PANEL_REUSE = 0.3  # the share of entries whose column a nearby row has too, from where panels are worth a trial
LEAST_SHARE_IN_BLOCKS = 0.4  # of the entries, to repay the second pass over the result that a composite takes


# Steps on a table's rows
MOST_COMPARED_PAIRS = 256  # of arrays that may overlap; for more, sorting them by address is quicker
TABLE_BLOCK_ELEMENTS = 1 << 22  # that a pass over a whole table copies at a time, which bounds its memory
ROW_STEP_CYCLES = 16  # for fetching a row, beside those for its elements
LINES_IN_FLIGHT = 128  # prefetched ahead of a step; three times as many take a quarter longer on a busy machine
REPEAT_SAMPLES = 16  # of a batch's sorted ids, which tell how many more entries it takes to reach so many lines
MOST_LINES_OF_A_TABLE_ROW = 8  # the hardware follows a longer row by itself


# Contraction order and loop order, which are planned without looking at the data
LEAST_PLANNED_EXTENT = 32  # a plan outlives the call that it was made for, whose sizes may be tiny
DENSE_PRODUCT_DISCOUNT = 0.25  # dense products run from register tiles
STORE_COST = 4  # in terms of a sum, for writing and reading one element of a partial result
SHARE_OF_NEW_ENTRIES = 0.25  # of a sparse product's terms, those that start a new entry
MOST_SEARCHED_INDICES = 5  # the search is factorial in them; past this, each step takes the cheapest
TYPICAL_ROWS = 10_000.0  # of the matrix on which loop orders are compared
TYPICAL_ROW_LENGTH = 10.0  # and its entries in a row
CONVERSION_COST = 3.0  # in passes over the entries: to count, to sort and to move them
MOST_PERMUTED_AXES = 5  # every order of so many is tried, which is 120
MOST_DENSE_ROWS = 1 << 24  # past this, the offsets of a top level that nobody asked for take 128 MiB

# Fusion
LARGEST_FUSED_EXPRESSION = 250  # nodes; a larger one spills its registers, and compiles slowly
MOST_REPEATED_OPERATIONS = 4  # cheap ones, which cost about as much as loading a stored result
LARGEST_HYPERSPARSE_EXPRESSION = 2000  # nodes; far larger, since the alternative may not fit in memory
MOST_RECOMPUTED_OPERATIONS = 12  # in place of storing a term that is as large as the gradient
MOST_SAMPLED_OPERATIONS = 64  # in one expression of `on`, which repeats a value for each use of it
FEW_JOINED_ARRAYS = 4  # in one expression, each of whose elements tests every piece; more take longer than a copy
MOST_JOINED_ARRAYS = 24  # where the alternative is a launch for each piece, or a pass over whole tables
FEWEST_ROLLED = 4  # alike steps that become one loop; fewer compile quickly, and would leave threads idle
FUSED_BLOCK_ROWS = 256  # rows of usual length keep their entries' temporaries in a core's own cache
FUSED_BLOCK_BANDS = 2  # and so do this many rows of tiles
ONLINE_TILES = 8  # in a piece of an online softmax, whose scores and gathered rows then stay in the nearest cache
MOST_FUSED_STAGES = 32  # in one kernel; the blocks of more would not stay in the cache together

# Specializing and remembering
WIDEST_SPECIALIZED = 1024  # a longer row gains nothing from a constant length
MOST_HEADS = 16  # a middle dimension of at most this is taken for heads, and not for a batch
MOST_SPECIALIZATIONS = 6  # of one program; a width that keeps changing then stays symbolic
ESTIMATED_BATCHES = 1, 8, 64  # that the cost model plans for; any other gets the plan of the nearest
MOST_REMEMBERED_PLANS = 1024  # of one program, so that ever new shapes take no more memory
MOST_OUTLINES = 256  # kept for PyTorch's recorders: more calls than lie between a large model's two passes
MOST_SET_ASIDE = 8  # programs for other values of outside variables, such as a module's other mode

# Patterns that keep coming back
SHARE_TO_INVEST = 0.25  # of the time that a program has spent on a pattern, for making later calls on it faster
SECONDS_TO_COMPILE_A_NODE = 0.05  # about, for a kernel on a pattern
SECONDS_TO_REINDEX_AN_ENTRY = 1e-8  # for its place in a transpose and the table that moves its value, set high
FEWEST_WATCHED_ENTRIES = 1 << 14  # with fewer, timing a call would cost about what it could gain
FEWEST_NARROWED_ENTRIES = 1 << 20  # with fewer, the indices lie near enough that their width hardly shows

# Tiles and unrolling on a CPU
WIDE_ROW_BYTES = 192  # from here, searching for its own rows costs a thread less than a copy of them all
PANEL_DEPTH = 1024  # steps of the sum in a packed panel, which then fills half of a core's cache
ROW_TILES_PER_BLOCK = 48  # enough to repay packing the panel that they share
MOST_TILE_ROWS = 12  # each needs a register for its address
FEW_BLOCKS = 2  # of a result; with no more, threads share the terms instead
SHARED_PANEL_DEPTH = 128  # of a panel then, so that a short sum still gives each thread some
PANEL_ROW_ENTRIES = 16  # that repay the mispredicted end of a row; a sparser matrix gets wider panels
MOST_PANEL_ROWS = 384  # of a sparse matrix, which repay packing the dense rows that a panel of it names
FEWEST_PANEL_ROWS = 64  # with fewer, that packing costs more than further threads gain
LONGEST_PANEL = 2048  # columns; a row of one is summed with no flush, and a longer one's dense rows leave the cache
TOTALS_IN_FLIGHT = 8  # vectors; with fewer, a sparse row waits for its additions and not for its loads
MOST_PERMUTED_VECTORS = 16  # of a table; looking through more takes as long as loading each lane's element
TURNED_BAND_ROWS = 128  # of totals that are transposed together, whose runs in the result the hardware then follows
TALLEST_PANEL = 1024  # rows that the tuner tries; the totals of more leave a core's own cache
WEIGHT_PANEL_BYTES = 512  # of each input of a pruned layer; a tile of inputs then fits the nearest cache
FEWEST_TILES_PACKED_IN_A_FILE = 8  # of a dense layer's outputs; a smaller one is worth a planned copy
MOST_PACKED_DENSITY = 0.4  # of a layer's floats; with more entries, a dense product may be faster
MOST_PACKED_INT8_DENSITY = 0.25  # and of its bytes, whose dense products need no interleaving
STREAMED_TILE = 1024  # elements; memory streams only long pieces
BLOCK_TILE_ROWS = 4  # of a dense block that share each load, with registers left for several vectors
SMALL_BLOCK = 16  # the largest constant extent that is unrolled whole
MOST_UNROLLED = 64  # copies of a body by default; more no longer fit the cache of decoded instructions
LARGEST_TILE = 1024  # elements of an accumulator that nobody asked for, which stay in the nearest cache
LARGEST_LOCAL_BYTES = 1 << 14  # of a temporary on the stack, which is small in a worker thread
SHORTEST_VECTOR_ROW = 24  # entries of an SpMV's row, from where loading their values as vectors repays a branch
DIAGONAL_ROWS = 8  # of a slice that is tested for diagonals; a taller one is broken more often by a mesh's edge
MOST_UNTESTED_ROWS = 1024  # between two such tests, so that a mesh is still found after a few irregular rows
MOST_DIAGONALS = 64  # of such a slice; a longer row has vector code of its own, and its sum may need a flush
MOST_GATHER_SLOWDOWN = 1.05  # beside scalar loads in rows of one length; in others, gathers spare mispredicted branches
GATHER_LANES = 8  # a wider gather wastes more on short rows than it gains on long ones
VECTORS_TO_ALIGN = 3  # of a gathered row, from where one more load costs less than those that straddle lines
MOST_VECTORS_OF_A_DOT = 8  # with no loop over them, the row that several dot products share stays in registers
MOST_VECTORS_IN_LINE = 32  # no processor has registers for more
MOST_LOOP_EXITS = 8  # from an unrolled sparse loop; each is one more branch to predict
MOST_TOTALS_IN_LINE = 16  # with no loop over them, a GPU's thread keeps their sums in registers
MOST_STORES_IN_LINE = 64  # that clear a tile; a larger one is in memory anyway
LONGEST_TRANSPOSED_RUN = 16  # as many as the widest vector has lanes of float32

# Prefetch distances
PREFETCH_BYTES = 4096  # in flight ahead of a loop, which about covers the wait for the shared cache
LOOKUP_BYTES = 12 << 10  # of the rows that ids look up, which with their straddled lines fit the nearest cache
CACHES_TO_REACH_MEMORY = 1.5  # of the shared cache; a kernel that touches more waits for main memory
FAR_PREFETCH_ROW_BYTES = 1536  # it then looks ahead so many times as far as its rows go into this
FARTHEST_PREFETCH = 128  # entries, which covers that wait even if most of them hit
LOOK_AHEADS_IN_A_SHORT_ROW = 4  # of ids; a longer row is looked ahead within, and so misses at most a quarter
ROWS_AHEAD = 4  # of an operand that is read in order, each of which takes a whole sparse row
ELEMENTS_AHEAD = 96  # of single elements, each of which takes only a cycle or two
MOST_PREFETCHED_LINES = 16  # of one row; the hardware follows a longer one by itself
PREFETCHED_ELEMENTS = 32  # of a row whose length is not known

# Merging and building patterns
AFFORDABLE_TABLE = 4096  # coordinates; past this, clearing a table must cost less than reading the entries
TIMES_LONGER_TO_GALLOP = 16  # than the tabled row, from where galloping through the other is faster
LARGEST_DIRECT_WORKSPACE = 1 << 16  # coordinates that are never hashed, since their arrays fit a core's cache
PLACES_TO_CLEAR_LAZILY = 8  # of a workspace for each term, from where a pass over the terms clears it sooner
TERMS_TO_PREDICT = 4  # for each coordinate, from where a branch on whether it is new is mostly right
PLACES_TO_SCAN = 64  # of a workspace for each term of a row, up to which a scan of flags beats a list and its sort
LONGEST_RANKED_ROW = 48  # coordinates that are sorted by comparing all with all, a vector at a time
SHORTLIST = 32  # entries ranked against each other, for a top k of up to half; the work grows with its square
MOST_BOUNDED_BYTES = 1 << 28  # set aside on the strength of a bound; pages that no task reaches are never touched
FEWEST_TO_REPAY_COMPILING = 1 << 21  # entries, on which NumPy takes as long as compiling a routine
MOST_INSERTION_MOVES = 12  # for each entry, past which a radix sort beats insertion into the rows
TRANSPOSE_ENTRIES_TO_PREFETCH = 1 << 17  # past this and the next, the lines being filled outgrow a core's cache
TRANSPOSE_COLUMNS_TO_PREFETCH = 1 << 12  # each is a line being filled
TRANSPOSE_ENTRIES_AHEAD = 16  # which covers a miss to the shared cache
TRANSPOSE_TASK_ENTRIES = 1 << 18  # a task with fewer loses more on the lines that it shares than it gains
TRANSPOSE_TASK_ENTRIES_IN_A_COLUMN = 8  # and so does one with fewer in each column
MOST_TRANSPOSE_TASKS = 8  # each has a cursor for every column

# Threads
GRAIN = 6000  # the work, in about cycles, that repays handing a share to one more thread
GRAINS_PER_EXTRA_TASK = 8  # further tasks only even out the load, so they must be larger
SPIN_NANOSECONDS = 250_000  # of an idle worker, which bridges the Python between two calls
TASKS_PER_THREAD = 8  # so that stealing can even out rows of unequal cost
ROW_WEIGHT = 4  # starting a row costs about as much as this many entries
MERGE_CYCLES = 6  # for a step of a merge, whose branch is often mispredicted
SEARCH_CYCLES = 16  # for a binary search in a usual row
PARTITION_SAMPLES = 256  # of the coordinates, which place each cut within a few percent
SMALL_STEP = 4096  # elements; reading the clock after each such step of a loop would show
SMALL_STEPS_BETWEEN_SIGNALS = 64  # a power of two, and still far below a millisecond
CATCH_UP_CYCLES = 24  # for fetching a row and its part of the history

# Memory
SMALLEST_POOLED = 1 << 15  # bytes; malloc reuses smaller buffers by itself
MOST_POOLED_BYTES = 1 << 30  # that freed buffers keep, to spare page faults
SMALLEST_MAPPED = 1 << 16  # bytes; a mapping of its own would waste most of a smaller array's pages
SMALLEST_FOR_HUGE_PAGES = 1 << 23  # bytes; the translations of a smaller array stay cached anyway
SHARE_FOR_HUGE_PAGES = 0.4  # of a table's pages that are in use, from where huge ones waste little
FIRST_SHARE_FOR_HUGE_PAGES = 0.125  # after one step, since a few more such batches reach the share above

# Optimizing a PyTorch model
LEAST_PRUNED = 0.3  # of a layer's weights; below this, skipping zeros never repays reading their positions
LEAST_MODULE_GAIN = 1.03  # for which a module's program replaces its `forward`; a smaller one is noise
# The optimized copy is given up if it takes so much longer than the model. Less is noise, or a call's checks.
SLOWER_MODEL_RATIO, SLOWER_MODEL_SECONDS = 1.05, 5e-5

# GPU schedules and memory
GPU_POOL_PARTS = 8  # the pool keeps one such part of the memory, as on a CPU, and leaves the rest to other libraries
GPU_CHUNK = 256  # entries that a group takes when they are balanced, enough to repay its search
GPU_LANES_FOR_ENTRIES = 8  # the rows of most graphs would leave most of a whole warp idle
GPU_MOST_TURNS = 4  # vectors of the result that a thread holds in its registers at once
GPU_MOST_UNROLLED_ROWS = 4  # of a block, for the same registers
GPU_WIDEST_PRIVATE_DOT = 64  # one thread takes a shorter dot product faster than several with shuffles
GPU_TERMS_FOR_A_BLOCK = 4096  # enough to repay combining its total with the others
GPU_SHORT_AXIS = 64  # that one thread may run through alone
GPU_THREADS = 128  # in a block, so that several blocks share a multiprocessor
GPU_MOST_COPIES = 1024  # of a result, which is enough blocks to fill a large GPU
GPU_MOST_COPIED_ELEMENTS = 1 << 24  # in all of those copies, which bounds their memory
GPU_MOST_TURNS_IN_LINE = 4  # as many as a thread holds totals for
GPU_ENTRIES_IN_A_CHUNK = 64  # of a popular row, which would keep one group busy for long
GPU_LONG_ROW = 1024  # entries; a shorter row ends about as soon as the chunks that it would be cut into
GPU_GROUPS_AT_ONCE = 2048  # roughly, on a large GPU

# Tuning
MOST_BLOCK_PADDING = 2.2  # stored values for each entry; blocks gain about this much on plain rows
MOST_PADDING = 4.0  # in any other sparse format, which vectors can repay
MOST_DENSE_PADDING = 60.0  # in a dense one, which runs from register tiles
MOST_PLANNING_STEPS = 50_000  # of the search over formats, which then keeps the best plan so far
RECORD_SIZE_REACH = 2.0  # doublings by which a size may differ from a record's
RECORD_SKETCH_REACH = 2.0, 0.75, 2.0  # and likewise each measure in a pattern's sketch
NEAR_RATIO = 1.3  # to the best time, within which a candidate's neighbours are worth trying
CONTENDING_RATIO = 1.05  # and within which its first, short timing is worth repeating
CALLS_TO_AFFORD = 20  # in the time left, at its best hope, for a slow candidate to be tried; it may be far slower
COST_OF_A_COPY = 0.002  # of a body, as a share of the time: it takes longer to compile
CANDIDATES_FOR_A_THREAD = 4  # that are compiled together, which evens out their lengths
MOST_CANDIDATES_AHEAD = 8  # more would mostly be guesses that the next timings overturn
SECONDS_TO_COMPILE_A_CANDIDATE = 0.06  # about what each of them takes, until that has been measured
MOST_VALUES_TO_CONVERT_AHEAD = 1 << 20  # of an operand; converting more takes longer than a compilation
FINALISTS = 3  # that are timed again, since the fastest of many is partly the luckiest
SEMIFINALISTS = 8  # that race before them
SLOW_TASK_SECONDS = 0.02  # a slower task is not timed beside its default each time
PROMISING_LAYOUTS = 4  # from which the cost model descends
SECONDS_TO_DESCEND = 1.0  # which is about what those descents take
LEAST_GAIN = 1.02  # a smaller one is noise
RACING_SHARE = 0.15  # of the time, for timing the finalists again
CONFIRMING_SHARE = 0.05  # and for timing the whole program
MOST_KEPT_CONVERSIONS = 4  # of a task's operands, which bounds the tuner's memory
