"""A rank that falls so far behind that its peer reuses a mailbox slot must never cause wrong data."""

import pytest
from engine_calls import Combine, Dispatch, dispatch, fails
from engine_cases import Case, host_barrier, patience, run_engines

from tokenferry import Masked, PeerError, Timeout

CASE = Case(layout="by_expert", capacity=64, max_tokens=16)


def test_a_reader_that_was_masked_meanwhile_fails(threads):
    def run(engine):
        send = Dispatch(engine, CASE, split=True).start()
        host_barrier(engine.process_group)
        if engine.rank == 0:
            send.finish()
            engine.native.timeout = 0.05
            for seed in range(1, 5):
                dispatch(engine, CASE.but(seed=seed, masked=(1,)), mailbox=True)
        host_barrier(engine.process_group)
        if engine.rank == 1:
            with fails(engine, Masked, "without rank 1"):
                send.complete()
        host_barrier(engine.process_group)
        engine.reset()

    run_engines(threads, 2, run, mask_on_timeout=True)


@pytest.mark.parametrize("missed", [3, 7])
def test_a_late_combine_does_not_write_over_a_newer_call(threads, missed):
    def run(engine):
        plan = dispatch(engine, CASE, mailbox=True).plan
        back = Combine(engine, CASE, mailbox=True)
        send = Dispatch(engine, CASE.but(seed=1), split=True)
        for turn in range(2):
            host_barrier(engine.process_group)
            if engine.rank != turn:
                continue
            engine.native.timeout = 0.05
            for call in [lambda: back.start(plan)] + [engine.barrier] * missed:
                with fails(engine, (Timeout, PeerError)):
                    call()
            engine.native.timeout = patience(engine.device)
            send.start()
            engine.synchronize()
        host_barrier(engine.process_group)
        send.finish()

    run_engines(threads, 2, run)
