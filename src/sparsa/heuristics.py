"""Every threshold that decides how fast something runs, each with its reason. None changes what is computed."""

from __future__ import annotations

# Calls
ELEMENTS_TO_RELEASE_GIL = 4096  # below this, taking the GIL back can cost more than the work
NANOSECONDS_BETWEEN_SIGNALS = 100_000_000  # how long Ctrl-C may wait in a compiled loop


# Fusion
MOST_FUSED_STAGES = 32  # in one kernel; the blocks of more would not stay in the cache together

# Prefetching. An operand is prefetched once it outgrows so many of a core's own caches.
CACHES_TO_PREFETCH = 2
CACHES_TO_PREFETCH_SINGLE_LINES = 16  # out-of-order execution alone keeps enough single lines in flight
CACHES_TO_PREFETCH_IN_ORDER = 8  # the hardware follows rows in order, until the gathers crowd them out
SHORT_ROW_BYTES = 128  # up to this, the test for a prefetch shows beside the work on a row
BAND_SAMPLES, BAND_SAMPLE_GAP = 16, 251  # far enough apart that one long, sorted row does not pass for a band
ALWAYS_PREFETCH = False  # lets small inputs reach the prefetching code, for checking it
MOST_GATHERED_BYTES = 64 << 20  # beyond which each lane misses the page tables too, and scalar loads overlap better

# Streaming and realigning
SHARE_OF_SHARED_CACHE = 3 / 8  # what a kernel can count on, of a last-level cache that others use too
BAND_BYTES = 8192  # of rows that are put together before they are streamed, well within the nearest cache
CACHES_TO_REALIGN_EAGERLY = 1.0  # of the shared cache; the copy of an operand that fits it must cross between cores
GATHERS_TO_REALIGN_A_LINE = 2  # a gather saves one line, and the copy moves each line twice
GATHERS_TO_REALIGN_A_CACHED_LINE = 24  # as measured, where the shared cache holds the operand
GATHERS_TO_REALIGN_A_ROW = 40  # where a split vector costs two loads, a gather saves one for each of its lines
MOST_REALIGNED_BYTES = 256 << 20  # so that the copy never doubles a job's memory


# The system reports a whole cache, also to a guest that has two of its sixty cores. No core counts on more than these.
MOST_CACHE_BYTES = 128 << 10, 2 << 20, 32 << 20


# Sorting
FEWEST_FOR_NATIVE = 2048  # entries; below this NumPy is quick enough, and nothing has to be compiled
MOST_DIGIT_BITS = 11  # with more buckets, the lines that they are filling no longer stay in the cache
MOST_SORT_TASKS = 16  # each has a histogram, and those are added up by one thread
SORT_CYCLES = 1  # for an entry in a pass, set low because each pass moves the words from core to core


ROW_BYTES_TO_GROUP = 128  # a scatter of shorter rows adds them in place, which is faster than sorting their ids
USUAL_ROW_ELEMENTS = 64  # of a dimension whose size a kernel is not compiled for


# GPUs
GPU_LONG_ROW = 1024  # entries; a shorter row ends about as soon as the chunks that it would be cut into
GPU_GROUPS_AT_ONCE = 2048  # roughly, on a large GPU


# Steps on a table's rows
ROW_STEP_CYCLES = 16  # for fetching a row, beside those for its elements
LINES_IN_FLIGHT = 96  # prefetched ahead of a step, which about covers the wait for main memory
MOST_LINES_OF_A_TABLE_ROW = 8  # the hardware follows a longer row by itself
