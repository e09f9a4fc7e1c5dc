"""A trace reader written from docs/formats.md. It shares nothing with fulmen."""

import bisect
import io
import json
import struct
import zlib


class Bits:
    def __init__(self, data, features):
        self.text = "".join(f"{byte:08b}"[::-1] for byte in data)
        self.at = 0
        self.features = features

    def bits(self, count):
        self.at += count
        return int(self.text[self.at - count : self.at][::-1] or "0", 2)

    def unary(self):
        start, self.at = self.at, self.text.index("1", self.at) + 1
        return self.at - start - 1

    def rice(self, s):
        return (self.unary() << s) + self.bits(s)

    def doubling(self, s):
        q = self.unary()
        return (1 << (s + q - 1)) + self.bits(s + q - 1) if q else self.bits(s)

    def code(self):
        read, s = (self.rice, self.doubling)[self.bits(1)], self.bits(5)
        self.features.add(read.__name__)
        return lambda: read(s)

    def subset(self, m, n):
        if 2 * m > n:
            self.features.add("complement")
            return sorted(set(range(n)) - set(self.subset(n - m, n)))
        if m == 0:
            return []
        layout = "plain" if self.bits(1) == 0 else ("gaps", "runs")[self.bits(1)]
        self.features.add(layout)
        members = []
        if layout == "runs":
            skip, length = self.code(), self.code()
            while len(members) < m:
                start = skip() + (members[-1] + 2 if members else 0)
                members += range(start, start + length() + 1)
            return members
        s = max(((n - m // 2) // (m + 1)).bit_length() - 1, 0)
        gap = self.code() if layout == "gaps" else lambda: self.rice(s)
        for _ in range(m):
            members.append(gap() + (members[-1] + 1 if members else 0))
        return members

    def change(self, reference, m, n):
        d = self.doubling(4)
        dropped = set(self.subset(d, len(reference)))
        places = self.subset(m - (len(reference) - d), n - sum(member < n for member in reference))
        absent_before = [member - i for i, member in enumerate(reference)]  # C may be too long to build
        added = [place + bisect.bisect_right(absent_before, place) for place in places]
        return sorted([member for i, member in enumerate(reference) if i not in dropped] + added)


def selection_rows(stream, rows, lists, groups, k):
    n, kinds, before = 0, [0] * lists, [[]] * lists
    for _ in range(rows):
        z = stream.doubling(0)
        n += (z + 1) // 2 if z % 2 else -(z // 2)
        changed = -1
        for _ in range(stream.doubling(0)):
            changed += stream.doubling(0) + 1
            kinds[changed] = stream.bits(4)
        row = []
        for i, kind in enumerate(kinds):
            stream.features.add(kind)
            m = stream.doubling(4) if kind % 2 else min(k, n)
            neighbour = before[i] if kind in (4, 10, 11) else row[i - groups] if i >= groups else []
            if kind == 0:
                row.append(list(range(m)))
            elif kind in (2, 4):
                row.append(neighbour)
            else:
                row.append(stream.subset(m, n) if kind in (6, 7) else stream.change(neighbour, m, n))
        yield [value for members in row for value in members + [-1] * (k - len(members))]
        before = row


def expert_rows(stream, rows, ids):
    for _ in range(rows):
        offset, width = stream.bits(1), stream.bits(6)
        yield [stream.bits(width) - offset for _ in range(ids)]


def read(data):
    """The index's fields, `selections` and `experts` as flat rows, and the `features` that the file uses."""
    magic, version, size, checksum = struct.unpack_from("<8sIII", data)
    assert (magic, version) == (b"\x89TOPK\r\n\x1a", 1)
    assert zlib.crc32(data[:16] + data[20 : 20 + size]) == checksum
    index, blocks = io.BytesIO(data[20 : 20 + size]), io.BytesIO(data[20 + size :])

    def number():
        byte = index.read(1)[0]
        return byte if byte < 128 else byte - 128 + (number() << 7)

    names = ["layers", "groups", "k", "unit", "unit_size", "expert_layers", "experts_per_token", "expert_count"]
    out = {name: number() for name in [*names, "first_row"]}
    out["layer_ids"] = [number() for _ in range(out["layers"])]
    out["token_ids"] = [number() for _ in range(number())]
    out["settings"] = json.loads(index.read(number()) or "{}")
    out |= {"selections": [], "experts": [], "features": set()}
    lists, ids = out["layers"] * out["groups"], out["expert_layers"] * out["experts_per_token"]
    for _ in range(number()):
        rows, selections, experts = number(), blocks.read(number()), blocks.read(number())
        assert struct.pack("<I", zlib.crc32(selections + experts)) == index.read(4)
        if lists:
            out["selections"] += selection_rows(Bits(selections, out["features"]), rows, lists, out["groups"], out["k"])
        if ids:
            out["experts"] += expert_rows(Bits(experts, out["features"]), rows, ids)
    assert not index.read() + blocks.read()
    return out
