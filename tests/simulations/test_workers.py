from concurrent.futures import Future
from unittest import mock

import pytest

from veilrec.simulations.hosting import workers


@pytest.mark.parametrize(("jobs", "handed_over"), [(1, 0), (2, 1), (3, 2), (5, 2)])
def test_the_last_job_is_not_handed_to_a_worker(jobs, handed_over):
    """The one other worker stays busy until this process has nothing left to do."""
    pool = mock.Mock(size=1, submit=lambda job: Future(), result=lambda future: "worker")

    def finish_if_awaited(running, timeout, return_when):
        return mock.Mock(done=set() if timeout == 0 else set(running))

    with mock.patch.multiple(workers, _LocalPool=lambda *_: pool, wait=finish_if_awaited):
        done_by = list(workers.Workers("here", 2).map([lambda resident: resident] * jobs))
    assert (done_by.count("worker"), done_by.count("here")) == (handed_over, jobs - handed_over)
