"""The adapters in host memory. A thread reads them, so that no step waits for a file."""

import logging
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Thread

import torch

from radixmesh.errors import StartupError
from radixmesh.links import LinkError
from radixmesh.mesh.v1.worker_pb2 import Plan, Plans, Preparation, Prepared
from radixmesh.ranks import RankLostError
from radixmesh.services.worker.adapters.files import read_adapter
from radixmesh.services.worker.adapters.options import AdapterError
from radixmesh.services.worker.adapters.sites import Image, Sites
from radixmesh.services.worker.adapters.targets import Targets
from radixmesh.services.worker.feature import Preparer
from radixmesh.services.worker.group import Group, Team
from radixmesh.services.worker.layers import Model
from radixmesh.services.worker.parts.decoder import Decoder
from radixmesh.services.worker.slots import Step
from radixmesh.settings import Settings

log = logging.getLogger(__name__)


class Adapters(Preparer):
    """Each rank reads its own part. The first one passes on its orders, and gathers the answers."""

    reads = "adapter"

    def __init__(self, sites: Sites, most: int, readers: Group) -> None:
        self.sites, self.most, self._readers = sites, most, readers
        self._images: dict[int, Image] = {}
        self._thread = ThreadPoolExecutor(1, "adapters")
        self._gpu = sites.memory.device.index
        if readers.rank:
            Thread(target=self._follow, name="adapters", daemon=True).start()

    def prepare(self, preparation: Preparation) -> Future[Prepared]:
        return self._thread.submit(self._lead, Plans(preparations=[preparation]))

    def forget(self, ids: Iterable[int]) -> None:
        if ours := [id for id in ids if id in self._images]:
            self._thread.submit(self._lead, Plans(forgotten=ours))

    def reset(self) -> None:
        """Start an epoch, whose preparations come after any that the last one left."""
        if not self._readers.rank:
            self._thread.submit(lambda: self._lead(Plans(forgotten=list(self._images))))

    def load(self, plan: Plan, step: Step) -> None:
        for load in plan.adapter_loads:
            image = self._images.get(load.id)
            if image and 0 < load.adapter_slot <= self.sites.slots:
                self.sites.load(load.adapter_slot, image)
            elif not self._readers.rank:  # Another rank may be behind, in an epoch that has ended.
                raise LinkError("a plan loads an adapter that is not prepared, or into no slot")

    def _lead(self, order: Plans) -> Prepared:
        self._tell(0, order.SerializeToString())
        return self._obey(order)

    def _follow(self) -> None:
        try:
            while True:
                self._obey(Plans.FromString(self._tell(0, b"")))
        except RankLostError:
            pass  # The steps' thread ends this process.

    def _obey(self, order: Plans) -> Prepared:
        for id in order.forgotten:
            self._images.pop(id, None)
        if not order.preparations:
            return Prepared()
        (preparation,) = order.preparations
        answer, image = self._read(preparation)
        own, ranks = answer.SerializeToString(), range(self._readers.size)
        first, *others = (Prepared.FromString(self._tell(rank, own)) for rank in ranks)
        for rank, other in enumerate(others, 1):
            if not first.error and other.content_id != first.content_id:
                cause = other.error or "its files are not those that rank 0 has"
                first = Prepared(id=preparation.id, error=f"on rank {rank}, {cause}")
        if image and not first.error:
            self._images[preparation.id] = image
        # Else the first rank could plan a load before another has kept its image.
        self._readers.least(0)
        return first

    def _read(self, preparation: Preparation) -> tuple[Prepared, Image | None]:
        files = preparation.adapter
        try:
            if len(self._images) >= self.most:
                raise AdapterError(f"the worker holds {self.most} adapters: --max-loaded-loras")
            if self._gpu is not None:
                torch.cuda.set_device(self._gpu)
            targets = self.sites.targets
            adapter = read_adapter(files.path, files.content_id, targets.most_bytes)
            if files.content_id:  # Its load checked them, and the weights may be newer by now.
                adapter.copies.clear()
            image = self.sites.arrange(targets.changes(adapter))
            return Prepared(id=preparation.id, content_id=adapter.content_id), image
        except Exception as error:
            if not isinstance(error, AdapterError):
                log.exception("reading the adapter in %r failed", files.path)
            cause = (str(error) or type(error).__name__).encode(errors="replace").decode()
            return Prepared(id=preparation.id, error=cause), None

    def _tell(self, rank: int, data: bytes) -> bytes:
        """That rank's `data`, on all of them."""
        if not (group := self._readers).handle:
            return data
        data = data if group.rank == rank else b""
        (size,) = group.most(len(data))
        padded = torch.tensor(list(data.ljust(size + 1, b"\0")), dtype=torch.uint8)
        return group.sum(padded).numpy().tobytes()[:size]


def make_room(
    settings: Settings, model: Model, team: Team, device: torch.device, dtype: torch.dtype
) -> Adapters:
    assert isinstance(model, Decoder)
    slots, rank = settings.max_device_loras, settings.max_lora_rank
    if (most := settings.max_loaded_loras or 2 * slots) <= slots:
        raise StartupError(f"--max-loaded-loras must be more than --max-device-loras, {slots}")
    if (experts := settings.enable_lora_experts) and team.across.handle:
        raise StartupError("--enable-lora-experts does not work with --attn-dp-size")
    targets = Targets(model, rank, experts)
    try:
        sites = Sites(targets, slots, device, dtype)
    except RuntimeError as error:
        raise StartupError(
            f"there is no memory for {slots} adapters of rank {rank}: "
            "lower --max-device-loras or --max-lora-rank"
        ) from error
    log.info("%d adapters up to rank %d take %.2f GiB", slots, rank, sites.memory.nbytes / 2**30)
    return Adapters(sites, most, team.readers)
