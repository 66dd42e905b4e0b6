"""The parts that need no mesh."""

import asyncio
import logging
import threading

import pytest
from prometheus_client import CollectorRegistry, Histogram, generate_latest

from radixmesh import metrics, startup
from radixmesh.cli.probes import Probes
from radixmesh.errors import StartupError
from radixmesh.services.scheduler.reports import Reporter
from radixmesh.settings import Settings
from tests.scheduler.fake_worker import capacity
from tests.scheduler.simulator import Rig, order


def test_buckets_count_like_prometheus_clients_own():
    bounds, registry = (0, 0.5, 1, 8), CollectorRegistry()
    theirs, ours = Histogram("h", "", buckets=bounds, registry=registry), metrics.Buckets(bounds)
    for value, times in (0, 1), (0.25, 3), (0.5, 1), (1, 2), (20, 1):
        ours.observe(value, times)
        for _ in range(times):
            theirs.observe(value)
    (page := metrics.Page({})).histogram("h", "", ours)
    lines = bytes(page).splitlines()
    assert lines == generate_latest(registry).splitlines()[: len(lines)]


def test_merging_takes_no_label_for_a_line():
    def page(service, names):
        own = metrics.Page({"service": service})
        for name in names:
            own.gauge(name, "Help.", 1, tenant="\n# HELP c x\n")
        return bytes(own)

    merged = metrics.merge([page("1", "ab"), b"", page("2", "ba")]).splitlines()
    starts = [b"# HELP a", b"# TYPE a", b"a{servic", b"a{servic"]
    assert [line[:8] for line in merged] == starts + [each.replace(b"a", b"b") for each in starts]


@pytest.mark.parametrize(("interval", "ticks"), [(None, [13]), (20, [7, 11]), (1000, [])])
def test_lines_of_statistics_come_only_for_work(interval, ticks, caplog):
    """Five steps in each of the ticks from 4 to 11."""
    caplog.set_level(logging.INFO, "radixmesh")
    rig = Rig(capacity())
    reporter, logged = Reporter(rig.core, capacity(), interval, 0), []
    for tick in range(1, 40):
        if 4 <= tick <= 11:
            rig.submit(order(tick, [tick], max_tokens=5))
            rig.finish()
        reporter.tick(tick)
        logged += [tick] * (len(caplog.records) - len(logged))
    assert logged == ticks
    for record in caplog.records:
        assert record.fields["output_per_second"] == (5 if interval else 4)


def test_a_stuck_loop_is_alive_only_while_it_loads(monkeypatch):
    monkeypatch.setattr(startup, "settled", threading.Event())
    monkeypatch.setattr(metrics.process, "labels", {})
    probes = Probes("worker", Settings(freeze_timeout=0.05), None)
    loop = probes.loop = asyncio.new_event_loop()
    assert [probes.answer(path)[0] for path in ("/live", "/ready")] == [200, 503]
    startup.settled.set()
    assert [probes.answer(path)[0] for path in ("/live", "/ready")] == [503, 503]
    loop.run_until_complete(asyncio.sleep(0.01))
    loop.close()


def test_a_socket_folder_that_has_gone_ends_a_start_cleanly(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics.process, "labels", {})
    settings = Settings(worker_address=f"unix:{tmp_path}/gone/worker0")
    with pytest.raises(StartupError, match="cannot listen for metrics"):
        Probes("worker", settings, f"{tmp_path}/gone")
