"""The same training in each library, from rollick's settings.

A trainer takes an algorithm, an env, those settings and ``report``, which it calls with the frames so far.
It returns its deterministic policy, from a batch of observations to actions.
"""

import ctypes
import re
import sysconfig
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import DEVICE
from benchmarks.remote import ROOT


def rollick(algorithm, env, settings, report):
    import rollick

    # The peers save nothing as they go, and every policy gets the same test afterwards.
    operating = {
        "device": DEVICE,
        "threads": 1,
        "checkpoint_every": settings["total_frames"],
        "eval_episodes": 1,
    }
    if settings.get("device", DEVICE).startswith("cuda"):
        operating["cuda_graph"] = True
    with tempfile.TemporaryDirectory() as folder:
        return rollick.train(
            algorithm,
            env,
            out=folder,
            on_progress=lambda status: report(status.frames),
            **operating | settings,
        ).policy()


def _falling(first):
    return lambda left: first * max(left, 0)


def baselines_model(package, algorithm, env, settings):
    """Return a model of Stable-Baselines3, or of SBX, which has the same interface."""
    from stable_baselines3.common.env_util import make_vec_env

    options = {name: settings[name] for name in ("gamma", "batch_size", "learning_rate")}
    if settings["schedule"] == "linear":
        options["learning_rate"] = _falling(settings["learning_rate"])
    if algorithm == "ppo":  # both have separate tanh nets, and normalise each minibatch's advantages
        options |= {
            "clip_range": _falling(settings["clip_epsilon"])
            if settings["schedule_clip"]
            else settings["clip_epsilon"],
            "n_steps": settings["steps_per_batch"],
            "n_epochs": settings["epochs"],
            "gae_lambda": settings["gae_lambda"],
            "ent_coef": settings["entropy_coeff"],
            "vf_coef": settings["critic_coeff"],
            "max_grad_norm": settings["max_grad_norm"],
        }
    else:  # both have ReLU nets
        options |= {
            "buffer_size": settings["buffer_size"],
            "learning_starts": settings["warmup_frames"],
            "train_freq": settings["steps_per_batch"],
            "gradient_steps": round(settings["steps_per_batch"] * settings["updates_per_frame"]),
        }
    if algorithm == "sac":
        options |= {"tau": settings["tau"], "ent_coef": f"auto_{settings['initial_alpha']}"}
    if algorithm == "dqn":  # they count frames between target updates, where rollick counts gradient steps
        options |= {
            "target_update_interval": round(settings["target_interval"] / settings["updates_per_frame"]),
            "exploration_fraction": settings["exploration_frames"] / settings["total_frames"],
            "exploration_final_eps": settings["final_epsilon"],
        }
    return getattr(package, algorithm.upper())(
        "MlpPolicy",
        make_vec_env(env, settings["num_envs"]),
        policy_kwargs={"net_arch": list(settings["hidden_sizes"])},
        seed=0,
        device=DEVICE,
        **options,
    )


def baselines_policy(model):
    return lambda observations: model.predict(observations, deterministic=True)[0]


def _baselines(package_name, algorithm, env, settings, report):
    def on_step(*_):
        report(model.num_timesteps)
        return True

    model = baselines_model(__import__(package_name), algorithm, env, settings)
    report(0)
    model.learn(settings["total_frames"], callback=on_step)
    return baselines_policy(model)


sb3, sbx = partial(_baselines, "stable_baselines3"), partial(_baselines, "sbx")


def rejax_ppo(settings):
    """Return rejax's PPO on gymnax's CartPole. It always clips values too, and clips gradients one by one."""
    import optax
    from rejax import PPO

    batch = settings["num_envs"] * settings["steps_per_batch"]
    minibatches = batch // settings["batch_size"]
    updates = -(-settings["total_frames"] // batch) * settings["epochs"] * minibatches
    return PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": settings["activation"], "hidden_layer_sizes": settings["hidden_sizes"]},
        total_timesteps=settings["total_frames"],
        eval_freq=settings["total_frames"],
        skip_initial_evaluation=True,
        num_envs=settings["num_envs"],
        num_steps=settings["steps_per_batch"],
        num_minibatches=minibatches,
        num_epochs=settings["epochs"],
        learning_rate=optax.linear_schedule(settings["learning_rate"], 0.0, updates),
        gamma=settings["gamma"],
        gae_lambda=settings["gae_lambda"],
        clip_eps=settings["clip_epsilon"],
        ent_coef=settings["entropy_coeff"],
        vf_coef=settings["critic_coeff"],
        max_grad_norm=settings["max_grad_norm"],
    )


def rejax(algorithm, env, settings, report):
    import jax

    assert (algorithm, env) == ("ppo", "native/CartPole")
    ppo, frames = rejax_ppo(settings), 0
    # Several batches go in one call, so that returning to Python costs nothing to speak of.
    batches = max(1024 // ppo.iteration_size, 1)

    def learn_batch(_, state):
        left = jax.numpy.maximum(1 - state.global_step / ppo.total_timesteps, 0)
        return ppo.replace(clip_eps=ppo.clip_eps * left).train_iteration(state)

    report(0)
    state = jax.jit(ppo.init_state)(jax.random.PRNGKey(0))
    learn = jax.jit(partial(jax.lax.fori_loop, 0, batches, learn_batch)).lower(state).compile()
    while frames < ppo.total_timesteps:
        state = learn(state)
        report(frames := int(state.global_step))

    def most_likely(actor, observations):
        return actor.action_logits(actor.features(observations)).argmax(-1)

    return lambda rows: np.asarray(ppo.actor.apply(state.actor_ts.params, rows, method=most_likely))


def rltools(algorithm, env, settings, report):
    import gymnasium
    from rltools import SAC

    assert (algorithm, env) == ("sac", "Pendulum-v1")
    width, depth = settings["hidden_sizes"][0], len(settings["hidden_sizes"]) + 1
    # RLtools links against libpython, which the loader does not find beside a statically linked interpreter.
    for library in Path(sysconfig.get_config_var("LIBDIR")).glob(
        f"libpython{sysconfig.get_python_version()}.so"
    ):
        ctypes.CDLL(library)
    report(0)
    module = SAC(
        lambda: gymnasium.wrappers.RescaleAction(gymnasium.make(env), np.float32(-1), np.float32(1)),
        interface_name=f"rollick_{width}",
        force_recompile=True,  # so that its start-up does not depend on what an earlier run left
        force_blas=True,
        enable_evaluation=False,
        STEP_LIMIT=settings["total_frames"],
        REPLAY_BUFFER_CAP=settings["buffer_size"],
        N_WARMUP_STEPS=settings["warmup_frames"],
        GAMMA=settings["gamma"],
        ALPHA=settings["initial_alpha"],
        OPTIMIZER_ALPHA=settings["learning_rate"],
        CRITIC_POLYAK=1 - settings["tau"],
        **dict.fromkeys(["ACTOR_BATCH_SIZE", "CRITIC_BATCH_SIZE"], settings["batch_size"]),
        **dict.fromkeys(["ACTOR_HIDDEN_DIM", "CRITIC_HIDDEN_DIM"], width),
        **dict.fromkeys(["ACTOR_NUM_LAYERS", "CRITIC_NUM_LAYERS"], depth),
    )
    state = module.State(0)
    for frames in range(1, settings["total_frames"] + 1):
        state.step()
        report(frames)
    return lambda observations: 2 * np.array([state.action(row) for row in observations])


def load_example(lib, name):
    """Return the names that an example defines, when run on ``lib``. TorchRL runs the update uncaptured."""
    source = (ROOT / "examples" / f"{name}.py").read_text()
    if lib.__name__ != "rollick":
        source = source.replace("from rollick import capture", "capture = lambda function: function")
        source = re.sub(r"^from rollick\b", f"from {lib.__name__}", source, flags=re.M)
    names = {"__name__": name}
    exec(compile(source, name, "exec"), names)
    return names


def example(lib, name, flat_adam, frames, report):
    """Run an example, with a collector that reports. It returns the example's own score, and no policy."""
    names = load_example(lib, name)

    class Reporting(names["Collector"]):
        def __iter__(self):
            done = 0
            for batch in super().__iter__():
                yield batch
                report(done := done + batch.numel())

    names["Collector"] = Reporting
    report(0)
    return names["main"](frames, **({"adam": lib.objectives.FlatAdam} if flat_adam else {}))
