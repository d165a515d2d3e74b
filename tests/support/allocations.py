"""Counts the memory of the tensors that some code makes."""

import weakref

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    """In bytes: all that was allocated inside the block, and the most that was alive at once."""

    def __init__(self):
        super().__init__()
        self.total = self.peak = self._alive = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for address, storage in _storages(result).items():
            if address not in given:
                self.total += storage.nbytes()
                self._alive += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self._alive)
        return result

    def _free(self, size):
        self._alive -= size


def _storages(tree):
    plain = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and not hasattr(leaf, "__tensor_flatten__")]
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in plain}
