"""The sweep of wrong arguments, over torch and Keras. test_ray.py has Ray's."""

from operator import attrgetter

import mds
from tests.support import speech
from tests.support.arguments import check_refused, parameters_of


@parameters_of(("mds.torch.", "mds.keras."))
def test_a_wrong_argument_is_named(name, parameter):
    data = speech()
    dataset, loader = mds.torch.Dataset(data), mds.torch.loader(data, 2)
    call, good = {
        "mds.torch.Batch.to": (next(iter(loader)).to, {"device": "cpu"}),
        "mds.torch.Dataset": (mds.torch.Dataset, {"ds": data}),
        "mds.torch.Dataset.collate": (dataset.collate, {"examples": [dataset[0]]}),
        "mds.torch.Loader.rows_at": (loader.rows_at, {"step": 0}),
        "mds.torch.Loader.skip": (loader.skip, {"steps": 1}),
        "mds.torch.Loader.set_epoch": (loader.set_epoch, {"epoch": 1}),
        "mds.torch.Loader.load_state_dict": (
            loader.load_state_dict,
            {"state": loader.state_dict()},
        ),
    }.get(name) or (attrgetter(name[4:])(mds), {"ds": data, "batch_size": 2})
    check_refused(call, good, name, parameter)
