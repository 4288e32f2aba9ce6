import time


def timed(work, repeats, clock=time.process_time):
    """The least time of some runs, by default the processor's, and the last answer."""
    seconds = []
    for _ in range(repeats):
        answer = None  # or two large answers would be held at once
        started = clock()
        answer = work()
        seconds.append(clock() - started)
    return min(seconds), answer
