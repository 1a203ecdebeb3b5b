import pytest
from recording import clear_log

from sparsa.compiler.records import log
from sparsa.dispatch.programs import forget_programs


@pytest.fixture(autouse=True)
def fresh_log():
    """No record outlives its test, in the file or in a program."""
    yield
    forget_programs(log.read_log(warns=False).by_task)
    clear_log()
    log._LOGS.clear()
