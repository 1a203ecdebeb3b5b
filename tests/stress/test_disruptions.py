import pytest
from processes import finish, start
from stress.amounts import PATIENCE, amount

# The scenarios of one kind share a process, since starting one costs more than a quick round.
KINDS = {
    "ctrl-c": ["interrupted_compiling", "interrupted_kernels", "interrupted_streams", "interrupted_training"],
    "fork": ["forked_training", "forked_reading"],
    "kill": ["killed_caching", "killed_logging", "killed_saving"],
}


@pytest.mark.parametrize("kind", KINDS)
def test_work_survives(kind, tmp_path):
    script = f"""
        from stress import disruptions
        os.chdir({str(tmp_path)!r})
        for name in {KINDS[kind]}:
            getattr(disruptions, name)({amount(5, 100)})
            print(name)
    """
    private_cache = {"SPARSA_CACHE_DIR": tmp_path} if kind == "kill" else {}
    assert finish(start(script, **private_cache), PATIENCE).split() == KINDS[kind]
