import threading
import time

from feduq.thread_pool import ThreadPool


def test_nothing_runs_on_once_the_results_are_closed():
    begun, ended, second = [], [], threading.Event()

    def work(item):
        begun.append(item)
        if item:
            second.set()
            time.sleep(0.05)
        ended.append(item)
        return item

    results = ThreadPool(2).map(work, range(100))
    assert next(results) == 0
    second.wait()
    results.close()
    assert 1 < len(begun) == len(ended) <= 4
