"""Properties of the radix tree and the page pool, against plain dictionaries."""

import itertools
import random
from array import array

import pytest

from radixmesh.arrays import pack
from radixmesh.services.scheduler.pages import LeakError, PagePool
from radixmesh.services.scheduler.radix_tree import EVICTION_POLICIES, RadixTree
from radixmesh.services.scheduler.sequence import Client, Sequence
from tests.scheduler.fake_worker import capacity
from tests.scheduler.simulator import order


def nodes_of(tree):
    nodes = list(tree.root.children.values())
    for node in nodes:
        nodes += node.children.values()
    return nodes


def path_pages(node):
    return [] if node.parent is node else path_pages(node.parent) + list(node.pages)


@pytest.mark.parametrize("eviction", EVICTION_POLICIES)
@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("seed", range(8))
def test_the_tree_acts_like_a_dictionary_of_prefixes(seed, size, eviction):
    rng = random.Random(seed)
    tree = RadixTree(size, EVICTION_POLICIES[eviction])
    known, holders, numbers, texts = {}, [], itertools.count(), [()]
    for _ in range(400):
        key, base = rng.choice([b"", pack([0]), b"other"]), rng.choice(texts)
        tokens = (*base[: rng.randint(0, len(base))], *rng.choices([0, 1], k=rng.randrange(12)))
        texts.append(tokens)
        prefixes = [(key, tokens[:end]) for end in range(size, len(tokens) + 1, size)]
        node = tree.match(key, pack(tokens))
        assert path_pages(node) == [known[prefix] for prefix in prefixes if prefix in known]
        held = {page for holder in holders for page in path_pages(holder)}
        assert tree.evictable_above(node) == len(set(path_pages(node)) - held)
        if rng.random() < 0.5:
            # Start from a shorter hit at times, which makes duplicates.
            node = tree.match(key, pack(tokens[: rng.choice([len(tokens), size])]))
            assert list(tree.reuse(node)) == path_pages(node)
            while (begin := node.end) < len(prefixes):
                end = rng.randint(begin + 1, len(prefixes))
                pages = array("i", itertools.islice(numbers, end - begin))
                node, had = tree.insert(node, key, pack(tokens[begin * size : end * size]), pages)
                assert had == sum(prefix in known for prefix in prefixes[begin:end])
                known |= zip(prefixes[begin + had : end], pages[had:], strict=True)
            holders.append(node)
        elif holders and rng.random() < 0.9:
            tree.unlock(holders.pop(rng.randrange(len(holders))))
        else:
            count = rng.randint(0, tree.evictable_pages)
            freed = set(tree.evict(count))
            assert len(freed) == count
            assert freed <= set(known.values()) - held
            known = {prefix: page for prefix, page in known.items() if page not in freed}
        held = {page for holder in holders for page in path_pages(holder)}
        assert sorted(page for n in nodes_of(tree) for page in n.pages) == sorted(known.values())
        assert tree.evictable_pages == len(known) - len(held)


def cache(tree, tokens, first_page):
    node = tree.match(b"", pack(tokens))
    tree.reuse(node)
    if rest := tokens[node.end :]:
        pages = array("i", range(first_page, first_page + len(rest)))
        node, _ = tree.insert(node, b"", pack(rest), pages)
    tree.unlock(node)


@pytest.mark.parametrize(
    ("eviction", "pages"),
    [("lru", [11, 10, 21, 20, 31, 30]), ("lfu", [31, 30, 21, 20, 11, 10])],
)
def test_eviction_order(eviction, pages):
    tree = RadixTree(1, EVICTION_POLICIES[eviction])
    for token, uses in ((1, 3), (2, 2), (3, 1)):
        for _ in range(uses):
            cache(tree, [token, token], 10 * token)
    assert [tree.evict(1)[0] for _ in pages] == pages


def test_a_suffix_used_once_does_not_inherit_its_prefix_s_hits():
    tree = RadixTree(1, EVICTION_POLICIES["lfu"])
    for tokens, page in [([2], 20)] * 2 + [([1], 10)] * 5 + [([1, 7], 70)]:
        cache(tree, tokens, page)
    assert list(tree.evict(3)) == [70, 20, 10]


def test_hits_without_eviction_take_no_more_memory():
    tree = RadixTree(1, EVICTION_POLICIES["lru"])
    for _ in range(5000):
        cache(tree, [1, 2], 0)
    assert len(tree._leaves) < 100


@pytest.mark.parametrize("size", [1, 3, 4])
@pytest.mark.parametrize("seed", range(10))
def test_every_page_has_exactly_one_owner(seed, size):
    rng = random.Random(seed)
    pool = PagePool(capacity(size, 40, 6), EVICTION_POLICIES["lru"], reuse_prefixes=True)
    running = []
    for _ in range(500):
        action = rng.random()
        if action < 0.3 and pool.free_slots:
            prompt = rng.choices([0, 1], [9, 1], k=rng.randint(1, 20))
            sequence = Sequence(Client(), order(0, prompt))
            prefix = pool.find_prefix(sequence)
            if (left := pool.available() - pool.cost(prefix, len(prompt))) >= 0:
                pool.acquire(sequence, prefix)
                assert sequence.planned < len(prompt) <= sequence.room
                assert pool.available() == left
                running.append(sequence)
        elif action < 0.8 and running and pool.available():
            sequence = rng.choice(running)
            pool.grow([sequence])
            sequence.tokens.extend([0] * size)
            pool.share(sequence, len(sequence.tokens))
        elif running:
            pool.release(running.pop(rng.randrange(len(running))))
        owners = [pool.free_pages, *(node.pages for node in nodes_of(pool.tree))]
        for table in pool._tables.values():
            owners += [table.pages[table.node.end :], table.duplicates]
        assert sorted(itertools.chain(*owners)) == list(range(40))
        assert sorted(pool.free_slots + [one.slot for one in running]) == list(range(6))
    for sequence in running:
        pool.release(sequence)
    pool.check_unused()
    pool.flush()
    pool.free_pages.pop()
    with pytest.raises(LeakError, match="1 pages"):
        pool.check_unused()
