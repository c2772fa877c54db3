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
