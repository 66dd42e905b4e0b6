"""Four processes that import torch once, and then form the ranks of one engine after another."""

import multiprocessing
import os
import tempfile
import traceback
from dataclasses import replace
from multiprocessing.connection import wait

import torch
from torch import distributed

from radixmesh.ranks import LOCAL_RANK, Seat
from radixmesh.services.worker.ranks import joining, relay
from radixmesh.services.worker.ranks.lockstep import reserve_filler
from radixmesh.services.worker.ranks.main import follow, load
from radixmesh.settings import Settings
from tests.families.tiny import VOCABULARY
from tests.families.trial import SIZES
from tests.support.driving import Job, shared_prefix_jobs
from tests.support.replica import Replica
from tests.support.sameness import differences, random_orders
from tests.support.scheduled import Scheduled


class Crew:
    def __init__(self):
        self._members = []

    def run(self, folder, *trials, spread=False, **flags):
        """What each of `trials` returns for its replica's engine. There is one for each replica.

        With `spread`, a single rank acts as if there were other replicas.
        """
        flags = (
            {"dtype": "float32", "disable_cuda_graph": _shares_gpu(flags["tp_size"])}
            | SIZES
            | flags
        )
        settings = Settings(str(folder), attn_dp_size=len(trials), **flags)
        if len(trials) > 1:  # For the filler.
            settings = replace(settings, max_total_tokens=settings.max_total_tokens + 4)
        while len(self._members) < settings.tp_size:
            self._hire()
        pipes = [pipe for _, pipe in self._members[: settings.tp_size]]
        with tempfile.TemporaryDirectory() as meeting:
            for pipe in pipes:
                pipe.send((settings, meeting, trials, spread))
            answers = {}
            try:
                while len(answers) < len(pipes):
                    for pipe in wait(pipes):
                        answers[pipe] = answer = pipe.recv()
                        if isinstance(answer, Exception):
                            raise answer
            except BaseException:
                self.dismiss()
                raise
        return [answers[pipe] for pipe in pipes[:: len(pipes) // len(trials)]]

    def dismiss(self):
        while self._members:
            process, _ = self._members.pop()
            process.kill()
            process.join()

    def _hire(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        ours, theirs = context.Pipe()
        process = context.Process(target=_work, args=[len(self._members), theirs], daemon=True)
        process.start()
        theirs.close()
        self._members.append((process, ours))


def brief_trial(engine):
    """In a batch, in chunks and from the cache, but in few steps: an exchange takes gloo 1 ms."""
    driver, jobs = Scheduled(engine), shared_prefix_jobs(VOCABULARY, [(21, 9), (21, 3), (0, 1)], 3)
    before = driver.run(jobs)
    again = Job([*jobs[0].prompt, 7, 8], 2)
    assert driver.run([again]).cached_tokens > before.cached_tokens
    return [*jobs, again]


def compared_trial(engine):
    return brief_trial(engine), differences(engine, random_orders(0, 2, 30, 3))


def answers_to(orders, engine):
    """A trial."""
    return Replica("", engine).run(*orders)


def _shares_gpu(ranks):
    return 0 < torch.cuda.device_count() < ranks


def _work(rank, pipe):
    os.environ[LOCAL_RANK] = str(rank)
    while True:
        try:
            pipe.send(_take_part(*pipe.recv()))
        except Exception as error:
            error.add_note(f"rank {rank}: {traceback.format_exc()}")
            pipe.send(error)


def _take_part(settings, meeting, trials, spread):
    os.environ.pop(joining.SHARE_GPU, None)
    if _shares_gpu(settings.tp_size):
        os.environ[joining.SHARE_GPU] = "1"
    joining.take_device(settings, seat := Seat.of(settings))
    team = joining.form_team(settings, seat, distributed.FileStore(f"{meeting}/store"))
    if spread:
        team.across = team.world
    engine, outcome = load(settings, team), None
    if not seat.leads:
        follow(relay.receive(team.replica), engine)
    elif len(trials) == 1:
        outcome = trials[0](engine)
    else:
        outcome = _in_lockstep(trials[seat.replica], engine, team.votes)
    if engine.followers:
        engine.followers.end()
    team.world.least(0)
    distributed.destroy_process_group()
    return outcome


def _in_lockstep(trial, engine, votes):
    engine.capacity, filler = reserve_filler(engine.capacity)
    launch = engine.launch

    def vote_and_launch(plan):
        votes.most(True)
        launch(plan)

    engine.launch = vote_and_launch
    outcome = trial(engine)
    while votes.most(False) == [True]:
        launch(filler)
    return outcome
