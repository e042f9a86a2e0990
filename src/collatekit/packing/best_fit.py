"""Best-fit decreasing, in steps that each fill a whole range of rows with the same room."""

from heapq import heappop, heappush

from .histogram import Fill, FilledRows, Histogram


def best_fit(histogram: Histogram, capacity: int, first_row: int = 0) -> FilledRows:
    """Pack positive lengths into new rows, numbered from `first_row`."""
    fills: list[Fill] = []
    shortest = min(histogram, default=0)
    # Ranges of rows, as (-room, -first row, rows). Lengths fall, so a range that comes to fit is tighter than all that
    # fit already: a stack keeps those in order, with the best on top.
    fitting: list[tuple[int, int, int]] = []
    too_tight: list[tuple[int, int, int]] = []
    end = first_row
    for length, left in histogram.items():
        while too_tight and -too_tight[0][0] >= length:
            fitting.append(heappop(too_tight))
        while left:
            if fitting:
                room, first, available = fitting.pop()
                room, first = -room, -first
            else:
                room, first, available = capacity, end, 0
            # A row stays the best fit until it has no room for another.
            copies = room // length
            if copies > left:
                copies = left
            rows = left // copies
            if not available:
                end += rows
            elif rows < available:
                fitting.append((-room, -first - rows, available - rows))
            else:
                rows = available
            fills.append((length, first, rows, copies))
            left -= rows * copies
            room -= length * copies
            if room >= length:
                fitting.append((-room, -first, rows))
            elif room >= shortest:
                heappush(too_tight, (-room, -first, rows))
    return FilledRows(end, fills)
