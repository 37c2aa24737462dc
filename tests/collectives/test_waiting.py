from torchdist.collectives.waiting import Wakeup


def test_a_wait_ends_even_if_its_time_is_up_before_it_begins():
    assert not any(Wakeup().wait(seconds) for seconds in (1e-9, 1e-7, 2e-6) for _ in range(1000))


def test_rings_are_kept_until_heard_and_then_count_once():
    bell = Wakeup()
    bell.ring()
    bell.ring()
    assert [bell.wait(0.001), bell.wait(0.001)] == [True, False]
