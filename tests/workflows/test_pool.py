"""The order in which fits in one process run."""

from lfads_suite.workflows.pool.threads import ThreadWorker, get_scheduling_callbacks


def test_tasks_run_one_at_a_time_in_round_robin_order():
    worker, order, started = ThreadWorker(3), [], set()

    def run(name):
        (callback,) = get_scheduling_callbacks()
        started.add(name)
        while len(started) < 3:
            callback.on_validation_epoch_end(None, None)
        for _ in range(4):
            order.append(name)
            callback.on_validation_epoch_end(None, None)

    for future in [worker.submit(lambda send, name=name: run(name), print) for name in "abc"]:
        future.result()
    worker.kill()
    assert sorted(order[:3]) == list("abc") and order == order[:3] * 4
    assert get_scheduling_callbacks() == ()
