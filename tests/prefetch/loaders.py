from torch.utils.data import DataLoader, Dataset


class Made(Dataset):
    def __init__(self, make, length):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def as_it_is(batch):
    return batch


def loader_of(make, kind=DataLoader, length=4, **options):
    options = {"batch_size": None, "num_workers": 1, "collate_fn": as_it_is} | options
    return kind(Made(make, length), **options)


def once_the_workers_are_idle(loader):
    """Start an epoch, and wait until all that its workers were asked for has arrived."""
    epoch = iter(loader)
    arrivals = [epoch._data_queue.get(timeout=60) for _ in range(epoch._tasks_outstanding)]
    epoch._source._data_queue = _Refilled(arrivals, epoch._data_queue)
    return epoch


class _Refilled:
    def __init__(self, first, queue):
        self.first, self.queue = first, queue

    def get(self, timeout=None):
        return self.first.pop(0) if self.first else self.queue.get(timeout=timeout)

    def get_nowait(self):
        return self.get(timeout=0)
