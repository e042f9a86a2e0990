"""docs/reference/plan-format.md, one example at a time. It shares no code with the package."""

import functools
import itertools
from collections import Counter

WORD = 2**32


def murmur3(state, *words):
    def rotated(word, bits):
        return (word << bits | word >> 32 - bits) % WORD

    for word in words:
        state ^= rotated(word * 0xCC9E2D51 % WORD, 15) * 0x1B873593 % WORD
        state = (rotated(state, 13) * 5 + 0xE6546B64) % WORD
    state ^= 4 * len(words)
    state = (state ^ state >> 16) * 0x85EBCA6B % WORD
    state = (state ^ state >> 13) * 0xC2B2AE35 % WORD
    return state ^ state >> 16


def permutation(seed, epoch, use):
    if seed is None:
        return lambda word: word
    high, low = divmod(seed % 2**64, WORD)
    k1, k2 = (murmur3(start, low, high, epoch, 1, use) for start in (1, 2))

    def permute(word):
        for key, factor in [(k1, 0xCC9E2D51), (k2, 0x85EBCA6B), (k1, 0xC2B2AE35), (k2, 0x1B873593)]:
            word = (word ^ key) * factor % WORD
            word ^= word >> 16
        return word

    return permute


def best_fit(lengths, capacity, rows=()):
    rows = list(rows)
    for length in sorted(lengths, reverse=True):
        fitting = [row for row in rows if sum(row) + length <= capacity]
        if fitting:
            max(fitting, key=sum).append(length)
        else:
            rows.append([length])
    return rows


def triples_first(lengths, capacity):
    left, rows = Counter(lengths), []
    while True:
        triples = ([capacity - a - b, b, a] for a in sorted(left) for b in sorted(left, reverse=True))
        row = next(([c, b, a] for c, b, a in triples if a <= b <= c and left[c] and Counter([a, b, c]) <= left), None)
        if row is None:
            return rows + best_fit(left.elements(), capacity)
        rows.append(row)
        left -= Counter(row)


def tight(lengths, capacity):
    rows, other = best_fit(lengths, capacity), triples_first(lengths, capacity)
    bound = max(-(-sum(lengths) // capacity), sum(2 * length > capacity for length in lengths))
    return other if capacity <= 131_072 and 100 * len(rows) > 101 * bound and len(other) < len(rows) else rows


def mixed(lengths, capacity):
    rows = [[] for _ in tight(lengths, capacity)]
    for length in sorted(lengths, reverse=True):
        min(rows, key=sum).append(length)
    if all(sum(row) <= capacity for row in rows):
        return rows
    taken = [row.pop(1 + number % (len(row) - 1)) for number, row in enumerate(rows) if len(row) > 1]
    return best_fit(taken, capacity, sorted(rows, key=lambda row: capacity - sum(row)))


def lengths_in_rows(lengths, capacity, plan):
    rows = {"tight": tight, "mixed": mixed}[plan]([length for length in lengths if length], capacity)
    for number in range(lengths.count(0)):
        rows = rows or [[]]
        rows[number % len(rows)].append(0)
    return [sorted(row, reverse=True) for row in rows]


def rows(lengths, capacity, seed=None, epoch=0, plan="tight"):
    line = sorted(range(len(lengths)), key=permutation(seed, epoch, 1))
    lines = {length: iter([index for index in line if lengths[index] == length]) for length in set(lengths)}
    filled = [[next(lines[length]) for length in row] for row in lengths_in_rows(lengths, capacity, plan)]
    return [filled[number] for number in sorted(range(len(filled)), key=permutation(seed, epoch, 2))]


def batches(lengths, max_tokens, epoch, seed=0, rank=0, world_size=1, pad_to_multiple_of=1):
    widths = [-(-max(length, 1) // pad_to_multiple_of) * pad_to_multiple_of for length in lengths]
    ties = permutation(seed, epoch, 1)
    line, cut = sorted(range(len(lengths)), key=lambda index: (-widths[index], ties(index))), []
    while line:
        size = max_tokens // widths[line[0]]
        cut.append(line[:size])
        line = line[size:]
    while len(cut) % world_size:
        batch = max(cut, key=len)
        at = cut.index(batch)
        cut[at : at + 1] = batch[: len(batch) // 2], batch[len(batch) // 2 :]
    return [cut[number] for number in sorted(range(len(cut)), key=permutation(seed, epoch, 2))][rank::world_size]


def shared(one, other):
    length = next((at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), None)
    length = min(len(one), len(other)) if length is None else length
    return length if length >= 16 else 0


def size_of(examples, reserve=0):
    """The first 16 tokens are shared together or not at all, and each later token is known by all before it."""
    long = [tuple(example) for example in examples if len(example) >= 16]
    later = {example[:stop] for example in long for stop in range(17, len(example) + 1)}
    short = sum(len(example) for example in examples if len(example) < 16)
    return short + 16 * len({example[:16] for example in long}) + len(later) + reserve * len(examples)


def parts_of(group, examples, capacity, reserve):
    def size(part):
        return size_of([examples[index] for index in part], reserve)

    line = sorted((index for index in group if len(examples[index]) >= 16), key=examples.__getitem__)
    if line:
        with_previous = [0, *(shared(examples[a], examples[b]) for a, b in itertools.pairwise(line))]
        trunk = examples[line[with_previous.index(max(with_previous))]]
        line.sort(key=lambda index: shared(examples[index], trunk))
    line = [index for index in group if len(examples[index]) < 16] + line

    @functools.cache
    def best(stop):
        fitting = [start for start in range(stop) if size(line[start:stop]) <= capacity]
        ways = [[*best(start), line[start:stop]] for start in fitting]
        return min(ways, key=lambda parts: (sum(map(size, parts)), len(parts)), default=[])

    return [sorted(part) for part in best(len(line))]


def grouped_rows(examples, values, capacity, seed=0, epoch=0, plan="tight", reserve=0):
    groups = {}
    for index, value in enumerate(values):
        groups.setdefault(object() if value is None else value, []).append(index)
    parts = [part for group in groups.values() for part in parts_of(group, examples, capacity, reserve)]
    sizes = [size_of([examples[index] for index in part], reserve) for part in parts]
    return [[index for part in row for index in parts[part]] for row in rows(sizes, capacity, seed, epoch, plan)]
