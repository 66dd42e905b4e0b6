"""What /metrics says equals what real clients saw."""

import json
import os
import re
import signal
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, closing, contextmanager

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from radixmesh import Client, RadixmeshError
from tests.support.mesh import ROOT, Mesh, wait_until
from tests.support.ports import free_ports
from tests.tenants.conftest import Gateway

MODEL, TENANT, KEY = 'a "model"\\é', 'team "a"\\', "sk-a"
ADMIN = "sk-admin"
SLOTS, POOL = 3, 2048
LONG = {"max_tokens": 600, "ignore_eos": True}
USAGE = [f"sglang:{name}_total" for name in ("num_requests", "prompt_tokens", "generation_tokens")]
USAGE.append("sglang:cached_tokens_total")
LOAD = "num_running_reqs", "num_queue_reqs", "num_used_tokens", "token_usage", "gen_throughput"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


class Scrape:
    """Called with a name and labels, it sums the samples of all its pages that match."""

    def __init__(self, *urls):
        self.samples = []
        for url in urls:
            request = urllib.request.Request(f"{url}/metrics", None, bearer(ADMIN))
            with urllib.request.urlopen(request, timeout=20) as response:
                self.text = response.read().decode()
            families = list(text_string_to_metric_families(self.text))
            assert len({family.name for family in families}) == len(families)
            self.samples += [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        found = [each for each in self.samples if each.name == name]
        assert found, name
        return sum(each.value for each in found if labels.items() <= each.labels.items())

    def series(self):
        return {(each.name, *sorted(each.labels.items())) for each in self.samples}


@contextmanager
def gains(*urls):
    """After the block, what it gives tells by how much a series rose."""
    before = Scrape(*urls)
    yield lambda name, **labels: after(name, **labels) - before(name, **labels)
    after = Scrape(*urls)


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    tenants = tmp_path_factory.mktemp("tenants") / "tenants.yaml"
    slow = {"keys": "sk-slow", "tokens_per_minute": 1}
    tenants.write_text(json.dumps({TENANT: {"keys": KEY}, "slow": slow}))
    (port,) = free_ports(1)
    with Mesh(
        ROOT / "benchmarks/shapes/tiny",
        *("--load-format=dummy", "--device=cpu", "--dtype=float32", "--freeze-timeout=60"),
        *("--served-model-name", MODEL, "--tenants-file", tenants, "--enable-metrics"),
        *(f"--max-running-requests={SLOTS}", f"--max-total-tokens={POOL}"),
        *(f"--metrics-address=127.0.0.1:{port}", "--decode-log-interval=5", "--api-key", ADMIN),
        env={"OMP_NUM_THREADS": "1"},
    ) as mesh:
        mesh.private = f"http://127.0.0.1:{port}"
        yield mesh


@pytest.fixture(scope="module")
def second(mesh, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    with closing(Gateway(mesh, folder, "--served-model-name", MODEL)) as gateway:
        yield gateway.ready()


@pytest.fixture(scope="module")
def sdk(mesh):
    with Client(mesh.grpc_address, api_key=KEY) as client:
        yield client


@pytest.fixture(scope="module")
def rest(mesh):
    with openai.OpenAI(base_url=f"{mesh.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def post(mesh, path, key=KEY, **body):
    request = urllib.request.Request(mesh.url + path, json.dumps(body).encode(), bearer(key))
    try:
        return urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as error:
        return error


def status(mesh, path, **body):
    with post(mesh, path, **body) as response:
        return response.status


def seen(result):
    return 1, result.usage.prompt, result.usage.output, result.usage.cached


def wait_for_rest(*urls):
    def rests():
        now = Scrape(*urls)
        return not any([now("radixmesh_open_sequences"), *(now(f"sglang:{n}") for n in LOAD)])

    wait_until(rests)


def test_counters_equal_the_usage_on_every_protocol(mesh, sdk, rest):
    prompt, options = "one two three " * 5, {"max_tokens": 7, "ignore_eos": True}
    body = {"model": MODEL, "max_tokens": 5, "extra_body": {"ignore_eos": True}}
    with gains(mesh.private) as gain:
        results = [
            sdk.generate(prompt, n=3, **options),
            *sdk.generate_batch([prompt] * 2, **options),
        ]
        whole = rest.completions.create(prompt=[prompt, "four"], n=2, **body)
        usage = {"include_usage": True}
        *_, last = rest.completions.create(prompt=prompt, stream=True, stream_options=usage, **body)
        urllib.request.urlopen(f"{mesh.url}/health_generate").close()
    rows = [*map(seen, results)]
    for count, each in (2, whole.usage), (1, last.usage):
        cached = each.prompt_tokens_details.cached_tokens
        rows.append((count, each.prompt_tokens, each.completion_tokens, cached))
    requests, _, output, cached = totals = [*map(sum, zip(*rows, strict=True))]
    assert cached
    assert [gain(name, model_name=MODEL, engine_type="unified") for name in USAGE] == totals
    assert gain(USAGE[2], is_streaming="false") >= whole.usage.completion_tokens
    assert gain(USAGE[2], is_streaming="true") >= last.usage.completion_tokens
    for name in "queue_time", "time_to_first_token", "e2e_request_latency":
        assert gain(f"sglang:{name}_seconds_count") == requests
        assert gain(f"sglang:{name}_seconds_bucket", le="+Inf") == requests
    assert gain("sglang:inter_token_latency_seconds_count") == output - 10
    assert gain("radixmesh_tenant_output_tokens_total", tenant=TENANT) == output
    assert gain("sglang:num_aborted_requests_total") == gain("radixmesh_errors_total") == 0
    assert Scrape(mesh.url)("sglang:cache_hit_rate") > 0


def test_every_answer_tells_where_its_time_went(mesh, sdk, rest):
    names = "queue", "prefill", "decode"
    body = {"model": MODEL, "extra_body": {"ignore_eos": True}, "max_tokens": 8, "prompt": "a"}
    began = time.monotonic()
    own = sdk.generate("a", max_tokens=8, ignore_eos=True).timings
    *_, chunk = rest.completions.create(stream=True, **body)
    answers = chunk, rest.completions.create(**body)
    sampling = {"max_new_tokens": 8, "ignore_eos": True}
    with post(mesh, "/generate", text="a", sampling_params=sampling) as response:
        meta = json.load(response)["meta_info"]
    told = [[answer.timings[f"{name}_seconds"] for name in names] for answer in answers]
    told.append([getattr(own, f"{name}_seconds") for name in names])
    told.append([meta[f"{name}_time"] for name in names])
    assert min(map(min, told)) > 0
    assert sum(map(sum, told)) < time.monotonic() - began
    assert own.queue_seconds + own.prefill_seconds == pytest.approx(own.first_token_seconds)
    assert sum(told[3]) <= meta["e2e_latency"]


def test_a_wait_for_a_slot_is_queue_time(sdk):
    results = sdk.generate_batch([[5]] * (SLOTS + 1), max_tokens=40, ignore_eos=True)
    *first, last = (each.timings for each in results)
    assert last.queue_seconds > first[0].decode_seconds / 2 > first[0].queue_seconds / 2 > 0


def test_refusals_are_no_answers(mesh, sdk):
    with gains(mesh.private) as gain:
        assert status(mesh, "/generate", key="wrong", text="a") == 401
        assert status(mesh, "/generate", text="a " * 2 * POOL) == 400
        with pytest.raises(RadixmeshError):
            sdk.generate("a", model="another")
        (update,) = sdk.stream_batch([[5] * 2 * POOL])
        assert update.error
    assert [gain(name) for name in USAGE] == [0] * 4
    codes = {"invalid_api_key": 1, "context_length_exceeded": 2, "model_not_found": 1}
    assert {code: gain("radixmesh_errors_total", code=code) for code in codes} == codes
    assert gain("radixmesh_errors_total") == 4


def test_a_stream_that_its_client_leaves_counts_as_far_as_it_went(mesh, sdk):
    with gains(mesh.url) as gain:
        with sdk.stream([5, 6, 7], **LONG) as stream:
            read = sum(len(next(stream).token_ids) for _ in range(3))
        with post(mesh, "/v1/completions", prompt=[8, 9], stream=True, **LONG) as response:
            response.readline()
        wait_for_rest(mesh.url)
    requests, prompt, output, _ = map(gain, USAGE)
    assert (requests, prompt, gain("sglang:num_aborted_requests_total")) == (0, 5, 2)
    assert read < output == gain("radixmesh_tenant_output_tokens_total", tenant=TENANT)


def test_an_aborted_request_counts_with_what_its_client_got(mesh):
    usage = {"include_usage": True}
    body = {"prompt": "a", "rid": "x", "stream": True, "stream_options": usage, **LONG}
    with gains(mesh.url) as gain, post(mesh, "/v1/completions", **body) as response:
        assert status(mesh, "/abort_request", rid="x") == 200
        last = json.loads(response.read().split(b"data: ")[-2])
    assert 0 < gain(USAGE[2]) == last["usage"]["completion_tokens"] < LONG["max_tokens"]
    assert gain(USAGE[1]) == last["usage"]["prompt_tokens"]
    assert gain("sglang:num_aborted_requests_total") == 1


def test_no_client_makes_a_series_and_no_stranger_learns_of_tenants(mesh):
    slow = [status(mesh, "/v1/completions", key="sk-slow", prompt="a b c") for _ in range(2)]
    assert slow == [200, 429]
    before = Scrape(mesh.private)
    assert before("radixmesh_tenant_throttled_total", tenant="slow") == 1
    for word in "ab":
        body = {"prompt": "a", "max_tokens": 1, "user": word, "rid": word, "cache_salt": word}
        assert status(mesh, "/v1/completions", **body) == 200
        assert status(mesh, "/v1/completions", model=word, **body) == 404
        assert status(mesh, f"/{word}") == 404
        assert status(mesh, "/generate", key=word) == 401
    new = Scrape(mesh.private).series() - before.series()
    assert {dict(labels).get("tenant") for _, *labels in new} <= {TENANT, "slow"}
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(urllib.request.Request(f"{mesh.url}/metrics", None, bearer(KEY)))


def test_two_gateways_add_up_to_one_replica_even_with_a_frozen_worker(mesh, second):
    urls, worker = (mesh.private, second.url), mesh.pids()["worker"]
    wait_for_rest(*urls)
    with ExitStack() as stack:
        for address, count in (mesh.grpc_address, 2), (second.address, 3):
            client = stack.enter_context(Client(address, api_key=KEY))
            stream = stack.enter_context(client.stream([5, count], n=count, **LONG))
            next(stream)
        os.kill(worker, signal.SIGSTOP)
        stack.callback(os.kill, worker, signal.SIGCONT)
        now = wait_until(lambda: (one := Scrape(*urls))("radixmesh_ready") == 5 and one)
        assert now("radixmesh_ready", service="worker") == 0
        assert (
            now("sglang:num_running_reqs") == now("radixmesh_sequences", state="running") == SLOTS
        )
        assert now("sglang:num_queue_reqs") == 5 - SLOTS
        assert now("sglang:max_total_num_tokens") == now("radixmesh_pool_tokens") == POOL
        assert now("sglang:num_used_tokens") == now("radixmesh_pool_tokens", state="held") > 0
        assert now("radixmesh_tenant_share_ratio", tenant=TENANT) == 0.5
        assert now("radixmesh_tenant_sequences", tenant=TENANT) == 2
        assert now("radixmesh_linked_gateways") == 2
    wait_for_rest(*urls)
    wait_until(lambda: Scrape(mesh.private)("radixmesh_tenant_sequences") == 0)


def test_evictions_are_counted_once(mesh, second, sdk):
    for first in range(10, 15):
        sdk.generate([first] * (POOL // 4), max_tokens=1)

    def agree():
        now = Scrape(second.url, mesh.private)
        return now("sglang:evicted_tokens_total") == now("radixmesh_evicted_tokens_total") > 0

    wait_until(agree)


def test_a_request_that_is_resumed_counts_once(mesh, second, monkeypatch):
    monkeypatch.setattr("random.SystemRandom.randrange", lambda *_: 0)  # the first address first
    with (
        gains(mesh.url) as gain,
        Client([second.address, mesh.grpc_address], api_key=KEY) as client,
        client.stream([5, 6], n=2, max_tokens=300, ignore_eos=True) as stream,
    ):
        next(stream)
        second.close()
        list(stream)
    assert tuple(gain(name) for name in USAGE) == seen(stream.result) == (1, 2, 600, 0)
    assert gain("radixmesh_recoveries_total", lost="gateway") == 2


def test_a_request_that_outlives_its_scheduler_counts_once(mesh, sdk):
    with gains(mesh.url) as gain:
        with sdk.stream([5, 7], n=2, max_tokens=300, ignore_eos=True) as stream:
            next(stream)
            os.kill(mesh.pids()["scheduler"], signal.SIGKILL)
            list(stream)
        wait_until(lambda: Scrape(mesh.url)("radixmesh_ready") == 5)
    assert tuple(gain(name) for name in USAGE) == seen(stream.result) == (1, 2, 600, 0)
    assert gain("radixmesh_recoveries_total", lost="replica") == 2
    assert gain("radixmesh_link_losses_total", peer="replica") == 1
    wait_for_rest(mesh.url)


def test_the_scheduler_logs_statistics(mesh, sdk):
    sdk.generate([5], max_tokens=20, ignore_eos=True)
    wait_until(lambda: re.search(r"statistics running=\d waiting=\d output_per_second", mesh.log()))


def test_dashboards_alerts_and_the_manual_name_only_series_that_exist(mesh, sdk):
    sdk.generate("a", max_tokens=1)
    now = Scrape(mesh.private)
    for peer in "replica", "worker", "tokenizer":
        assert now("radixmesh_link_latency_seconds_count", peer=peer)
    exported = {sample.name for sample in now.samples}
    pattern = r"\b(?:sglang:|radixmesh_|process_)\w+"
    for path in *ROOT.glob("deploy/grafana/dashboards/*"), ROOT / "deploy/prometheus/alerts.yml":
        assert set(re.findall(pattern, path.read_text())) <= exported
    manual = (ROOT / "docs/monitoring.md").read_text()
    families = re.findall(r"^# TYPE (?:sglang:|radixmesh_)(\w+)", now.text, re.MULTILINE)
    assert [name for name in families if f"`{name}`" not in manual] == []
