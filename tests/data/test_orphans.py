import os
import signal

from tests.jobs import finish, is_running, wait_for


def test_a_worker_that_was_orphaned_while_it_started_can_be_terminated(jobs):
    script = """
    class Rows(list):
        def __setstate__(self, state):  # in the worker, before it is shielded
            os.kill(state["trainer"], signal.SIGKILL)
            while os.getppid() == state["trainer"]:
                time.sleep(0.01)

    def report(_):
        with open("worker.pid", "w") as file:
            file.write(str(os.getpid()))
        time.sleep(300)

    if __name__ == "__main__":
        rows = Rows(range(8))
        rows.trainer = os.getpid()
        options = {"num_workers": 1, "worker_init_fn": report, "multiprocessing_context": "spawn"}
        list(td.get_strategy().distribute(torch.utils.data.DataLoader(rows, **options)))
    """
    trainer = jobs.start(jobs.script(script))
    finish(trainer, -signal.SIGKILL)
    report = jobs.folder / "worker.pid"
    wait_for(lambda: report.exists() and report.read_text(), trainer.output)
    os.kill(int(report.read_text()), signal.SIGTERM)
    wait_for(lambda: not is_running(report.read_text()))
