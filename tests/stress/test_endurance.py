from pathlib import Path

import pytest
from processes import finish, start
from stress.amounts import PATIENCE, amount


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads resident memory as Linux reports it")
def test_memory_stays_flat_over_mixed_calls_from_several_threads():
    calls = amount(2000, 100_000)
    script = f"from stress.endurance import growth; print(growth({calls}))"
    grown = int(finish(start(script, SPARSA_OPTIMIZE="always"), PATIENCE))  # no compiling follows the warm-up
    print(f"{calls:,} calls gained {grown:,} bytes")
    assert grown < 4 << 20
