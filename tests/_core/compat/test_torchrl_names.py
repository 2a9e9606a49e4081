import pickle

import pytest

import rollick.data
import rollick.objectives


def test_a_deeper_path_and_an_older_name_give_the_same_class():
    from rollick.collectors.distributed.ray import RayCollector
    from rollick.data import CompositeSpec
    from rollick.data.tensor_specs import Composite
    from rollick.objectives.sac import SACLoss

    assert Composite is CompositeSpec is rollick.data.Composite
    assert SACLoss is rollick.objectives.SACLoss is rollick.objectives.sac.SACLoss
    assert pickle.loads(pickle.dumps(RayCollector)) is rollick.collectors.RayCollector
    names = {}
    exec("from rollick.modules.models.models import *", names)
    assert names["MLP"] is rollick.modules.MLP


@pytest.mark.parametrize(
    ("module", "name", "advice"),
    [
        ("rollick.objectives", "DreamerActorLoss", "Subclass LossModule"),
        ("rollick.objectives.sac", "SacLoss", "Did you mean SACLoss"),
        ("rollick.envs.libs.gym", "MOGymEnv", "Use GymWrapper"),
        ("rollick.data", "SACLoss", "Import it from rollick.objectives"),
        ("rollick.trainers", "Trainer", "Use rollick.train"),
        ("rollick", "implement_for", r"docs/porting\.md"),
    ],
)
def test_an_absent_name_says_what_to_use(module, name, advice):
    with pytest.raises(ImportError, match=f"{module} has no {name}.*{advice}"):
        exec(f"from {module} import {name}")
    found = __import__(module, fromlist=["__name__"])
    assert not hasattr(found, name)
    with pytest.raises(AttributeError, match=advice):
        getattr(found, name)
