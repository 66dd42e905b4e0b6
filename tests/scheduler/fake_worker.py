"""A worker without a model, which shows any stale or misplaced KV as a wrong token.

Each KV cell holds a hash of the tokens up to its position. A token is derived from every cell
that the slot's page table leads to. A hidden state is the cell's bytes, and an input embedding
stands for the token that its bytes spell.
"""

import zlib
from array import array

import numpy as np

from radixmesh.arrays import ADVANCE, pack, unpack
from radixmesh.mesh.v1.common_pb2 import Capacity, ModelInfo, Sampling
from radixmesh.mesh.v1.worker_pb2 import Extras, Result

VOCABULARY = 23
MODEL = ModelInfo(
    path="fake", device="cuda", vocab_size=VOCABULARY, context_length=4096, hidden_size=1
)


def capacity(page_size=4, num_pages=64, num_slots=8, max_feed_tokens=32):
    return Capacity(
        page_size=page_size,
        num_pages=num_pages,
        num_slots=num_slots,
        max_feed_tokens=max_feed_tokens,
    )


def next_cell(previous, token):
    return zlib.crc32(token.to_bytes(4, "little"), previous) >> 1


def draw(cells, sampling, output):
    """A penalty makes it depend on which tokens count as output."""
    penalized = output if sampling.frequency_penalty else []
    return zlib.crc32(array("i", cells) + array("i", penalized), sampling.seed) % VOCABULARY


def logprob_at(position, token):
    return -float(position * VOCABULARY + token)


def expected_cells(order, output):
    cells = [0]
    for token in unpack((order.prompt_embeddings or order.prompt) + order.output).tolist() + output:
        cells.append(next_cell(cells[-1], token))
    return cells[1:]


def expected_output(order):
    """What `order` generates when it runs alone, with no pages and no cache."""
    cells, output = [0, *expected_cells(order, [])], []
    for _ in range(order.max_tokens - len(order.output) // 4):
        output.append(draw(cells[1:], order.sampling, unpack(order.output).tolist() + output))
        if output[-1] in order.stop_token_ids:
            break
        cells.append(next_cell(cells[-1], output[-1]))
    return output


class Slot:
    def __init__(self):
        self.table = {}
        self.sampling = None
        self.extras = Extras()
        self.output = []
        self.length = 0
        self.token = None


class FakeWorker:
    def __init__(self, capacity, busy_seconds=0.01):
        self.capacity = capacity
        self.busy_seconds = busy_seconds
        self.cells = np.full((capacity.num_pages, capacity.page_size), -1, np.int32)
        self.slots = [Slot() for _ in range(capacity.num_slots)]
        self.steps = 0

    def run(self, plan):
        assert plan.step == self.steps
        self.steps += 1
        for admission in plan.admissions:
            slot = self.slots[admission.slot]
            slot.sampling, slot.token = Sampling(), None
            slot.sampling.CopyFrom(admission.sampling)
            slot.extras.CopyFrom(admission.extras)
            slot.output = unpack(slot.extras.tokens)[slot.extras.prompt_length :].tolist()
        for number, index, page in unpack(plan.page_writes).reshape(-1, 3).tolist():
            assert 0 <= page < self.capacity.num_pages
            self.slots[number].table[index] = page
        spans = unpack(plan.spans).reshape(-1, 4).tolist()
        embeddings = {one.slot: unpack(one.values).tolist() for one in plan.embeddings}
        self._write(spans, unpack(plan.tokens).tolist(), embeddings)
        result = Result(step=plan.step, busy_seconds=self.busy_seconds, idle_seconds=0.001)
        result.counts = pack(logits for *_, logits in spans)
        result.tokens = pack(self._sample(span[0], result) for span in spans if span[3])
        for number, _, count, _ in spans:
            self._read(number, count, result)
        return result

    def _write(self, spans, known, embeddings):
        assert spans
        assert len({span[0] for span in spans}) == len(spans)
        assert len(known) <= self.capacity.max_feed_tokens
        feeds = [span[1] != ADVANCE for span in spans]
        assert feeds == sorted(feeds), "advancing spans come first"
        written = set()
        for number, start, count, logits in spans:
            slot = self.slots[number]
            if start == ADVANCE:
                assert (count, logits) == (1, 1)
                assert slot.token is not None, "nothing was sampled to advance from"
                start, tokens = slot.length, [slot.token]
            else:
                assert 0 < count <= len(known)
                tokens, known = known[:count], known[count:]
                given = embeddings.pop(number, [])
                assert len(given) <= count
                tokens[: len(given)] = given
            cell = int(self.cells[self._locate(slot, start - 1)]) if start else 0
            for position, token in enumerate(tokens, start):
                place = self._locate(slot, position)
                assert place not in written, "two spans write one cell"
                written.add(place)
                self.cells[place] = cell = next_cell(cell, token)
            slot.length, slot.token = start + count, None
        assert not known
        assert not embeddings

    def _read(self, number, count, result):
        slot = self.slots[number]
        extras, start, end = slot.extras, slot.length - count, slot.length
        first = max(start, extras.hidden_states_start)
        if extras.HasField("hidden_states_start") and first < end:
            cells = pack(self.cells[self._locate(slot, at)] for at in range(first, end))
            result.readouts.add(id=number, start=first, hidden_states=cells)
        first = max(start + 1, extras.prompt_logprobs_start)
        tokens = unpack(extras.tokens)[first : min(end + 1, extras.prompt_length)].tolist()
        if extras.HasField("prompt_logprobs_start") and tokens:
            logprobs = [{"logprob": logprob_at(*pair)} for pair in enumerate(tokens, first)]
            result.readouts.add(id=number, start=first, prompt_logprobs=logprobs)

    def _locate(self, slot, position):
        index, offset = divmod(position, self.capacity.page_size)
        return slot.table[index], offset

    def _sample(self, number, result):
        slot = self.slots[number]
        pages = [slot.table[i] for i in range(-(-slot.length // self.capacity.page_size))]
        cells = self.cells[pages].ravel()[: slot.length]
        slot.token = draw(cells.tobytes(), slot.sampling, slot.output)
        slot.output.append(slot.token)
        if slot.sampling.HasField("top_logprobs"):
            result.logprobs.add(logprob=logprob_at(slot.length, slot.token))
        return slot.token
