"""`sparsa cache`: lists and clears the compiled kernels and the tuning log."""

from sparsa.autotune.listing import Candidate
from sparsa.autotune.report import describe_time
from sparsa.backends.cpu.runtime import disk_cache
from sparsa.backends.cpu.runtime.settings import cache_folder, describe_bytes
from sparsa.cli.terminal import open_console, print_facts, printable
from sparsa.compiler.graph.tasks import letter
from sparsa.compiler.records.log import log_path, read_log
from sparsa.compiler.records.record import Record


def _describe(record: Record) -> str:
    default, best = record.options[0], min(record.options, key=lambda option: option.seconds)
    sizes = " x ".join(f"{size:,}" for size in record.situation.sizes)
    chosen = Candidate({letter(number): format for number, format in best.choice.layout}, best.choice.schedule)
    times = f"{describe_time(default.seconds)} -> {describe_time(best.seconds)}" if default.seconds else "not timed"
    lines = record.task, f"    {sizes} on {record.processor}: {times}", f"    {chosen}"
    return "\n".join(map(printable, lines))


def list_cache() -> None:
    console, kernels, log = open_console(), disk_cache.entries(), read_log(warns=False)
    records = [record for records in log.by_task.values() for record in records]
    skipped = "".join(f"; {count:,} {kind}" for kind, count in log.skipped.items())
    facts = [
        ("Folder", str(cache_folder())),
        ("Kernels", f"{len(kernels):,} ({describe_bytes(sum(file.st_size for file in kernels.values()))})"),
        ("Tuning records", f"{len(records):,}{skipped}"),
    ]
    print_facts(console, facts)
    for record in records:
        console.print(f"\n{_describe(record)}", soft_wrap=True)


def clear_cache(kernels: bool, records: bool) -> None:
    removed = []
    if kernels:
        for path in (files := disk_cache.entries()):
            path.unlink(missing_ok=True)
        removed.append(f"{len(files):,} kernels")
    if records:
        removed.append(f"{sum(map(len, read_log(warns=False).by_task.values())):,} tuning records")
        log_path().unlink(missing_ok=True)
    print(f"Removed {' and '.join(removed)} from {printable(str(cache_folder()))}")
