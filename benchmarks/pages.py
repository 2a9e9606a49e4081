"""The saved results, and the tables that the manual gets from them."""

import json
from dataclasses import replace

from benchmarks import report
from benchmarks.harness import DEVICE, GeometricMean, targets_on
from benchmarks.remote import ROOT
from benchmarks.uncertainty import judge

RESULTS = ROOT / "benchmarks" / "results" / "speed.json"
DOCS = ROOT / "docs"

LOOPS = {
    "ppo_cartpole_frame": "PPO, CartPole-v1",
    "ppo_native_frame": "PPO, compiled CartPole",
    "ppo_native_1024_frame": "PPO, 1,024 compiled CartPoles",
    "sac_pendulum_64_frame": "SAC, Pendulum-v1, 64×64",
    "sac_pendulum_frame": "SAC, Pendulum-v1, 256×256",
    "dqn_cartpole_frame": "DQN, CartPole-v1, 256×256",
    "example_ppo_frame[Adam]": "`examples/ppo.py`, torch's Adam",
    "example_ppo_frame[FlatAdam]": "`examples/ppo.py`, `FlatAdam`",
    "example_sac_frame[Adam]": "`examples/sac.py`, torch's Adam",
    "example_sac_frame[FlatAdam]": "`examples/sac.py`, `FlatAdam`",
}
HEADLINES = list(LOOPS)[:6]
"""The loops that the README shows."""
COMMANDS = {
    "ppo_native_command": "100,000 frames of PPO on the compiled CartPole, from launch to exit",
    "cartpole_time_to_475": "Until CartPole returns 475: a compiled env and tuned settings, against RL Zoo's",
    "command_to_first_update[warm]": "From launch to the first update",
    "command_to_first_update[cold]": "The same with empty caches",
    "eight_seeds_command": "Eight PPO seeds of 20,000 frames with `--jobs 2`, against eight commands",
    "update_memory[ppo]": "Peak memory of a captured PPO update, batch 32,768",
    "update_memory[sac]": "Peak memory of a captured SAC update, batch 16,384",
    "atari_step_size": "Memory for each Atari step in DQN's buffer",
}
LANDINGS = {
    "lander_time_to_200[ppo]": "PPO on LunarLander-v3",
    "lander_time_to_200[sac]": "SAC on LunarLanderContinuous-v3",
}
FAMILIES = {
    "CartPole rollouts": ["cartpole_rollout*"],
    "A `SerialEnv` of CartPoles": ["serial_16_cartpoles"],
    "1,024 compiled CartPoles": ["native_1024_cartpoles"],
    "dm_control rollouts": ["simple", "transformed", "serial"],
    "`ParallelEnv`": ["parallel", "parallel_4_*", "parallel_16_*"],
    "Envs with Python objects": ["non_tensor_*"],
    "`step_mdp`": ["step_mdp_*"],
    "`Collector`": ["single*", "collector_16_*"],
    "A `Collector`'s batch of one frame": ["collector_one_*"],
    "Collectors in processes": ["sync*", "async*"],
    "Ray": ["ray_*"],
    "Replay, on TorchRL's workloads": ["rb_*"],
    "Replay of a million steps": ["replay_sample", "replay_prioritized_*"],
    "Tensors to bytes": ["tensor_to_bytestream_*"],
    "Return estimators": ["values[*", "gae_speed[*"],
    "Losses": ["*_speed[False-None]", "*_speed[False-backward]", "loss_mean"],
    "Losses under `torch.compile`": ["*_speed[True-None]", "*_speed[True-backward]", "*_speed[reduce-*"],
    "Time and memory at larger sizes": ["*_growth*", "rollout_memory*", "replay_memory*", "parallel_soak_*"],
}
NAMES = {
    "sb3": "Stable-Baselines3",
    "sbx": "SBX",
    "rltools": "RLtools",
    "torchrl": "TorchRL",
    "gymnasium": "Gymnasium",
    "envpool": "EnvPool",
    "bare": "the bare simulator",
    "imports": "importing torch, tensordict and Gymnasium",
    "first release": "rollick's first release",
    "plain": "the plain update",
    "long batch": "its own long batches",
    "listed way": "pickle, `torch.save` and three other ways",
    "processes": "our process collector",
}


def _load():
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def saved_records():
    """Return the record of each row that has run on this device."""
    return _load().get(DEVICE, {}).get("rows", {})


def save(name, record, areas):
    """Replace one row's record. The others stay, in the order of today's rows."""
    known = saved_records() | {name: record}
    measured = [row.name for rows in areas.values() for row in rows if not isinstance(row, GeometricMean)]
    records = {name: known[name] for name in measured if name in known}
    saved = _load() | {DEVICE: {"machine": report.describe_machine(DEVICE), "rows": records}}
    draft = RESULTS.with_suffix(".draft")
    draft.write_text(json.dumps(saved, indent=1, ensure_ascii=False) + "\n")
    draft.replace(RESULTS)


def _entries(rows, records):
    """Return ``{name: (row, its record or None)}``."""
    return {
        row.name: (
            row,
            report.summarize(row, records) if isinstance(row, GeometricMean) else records.get(row.name),
        )
        for row in rows
    }


def _lead(ratios):
    """Return one ratio or the range of several, with a loss in bold."""
    ends = dict.fromkeys([min(ratios), max(ratios)])
    return " to ".join(f"**{report.digits(end)}×**" if end < 1 else f"{report.digits(end)}×" for end in ends)


def _leads(records):
    by_peer = {}
    for record in filter(None, records):
        for peer, figures in record["ratios"].items():
            by_peer.setdefault(peer, []).append(figures["median"])
    return "; ".join(f"{_lead(ratios)} {NAMES.get(peer, peer)}" for peer, ratios in by_peer.items())


def loops_table(entries):
    """Return a line for each contender in each training loop."""
    lines = []
    for name, title in LOOPS.items():
        (row, record), (run_row, run) = entries[name], entries[name.replace("_frame", "_run")]
        for who in row.contenders:
            result, whole = (found["contenders"].get(who, {}) if found else {} for found in (record, run))
            figures = record["ratios"].get(who) if record else None
            outcome = f", {report.emphasized(judge(figures, row.targets[who]))}" if figures else ""
            lines.append(
                [
                    title if who == "rollick" else "",
                    NAMES.get(who, who),
                    report.cost(row, result).removesuffix("/frame") if result else report.UNMEASURED,
                    _lead([figures["median"]]) if figures else "",
                    f"{row.targets[who]:g}×{outcome}" if who in row.targets else "",
                    report.duration(result["start_up"]) if "start_up" in result else "",
                    report.cost(run_row, whole) if whole else "",
                ]
            )
    return report.table(
        ["Work", "Library", "A frame", "rollick's speed", "Target", "Start-up", "Whole run"], lines
    )


def headlines_table(entries):
    """Return a frame's cost beside Stable-Baselines3's and the fastest other peer's, which is bold if it wins."""
    lines = []
    for name in HEADLINES:
        if (record := entries[name][1]) is None:
            continue
        costs = {who: result["median"] for who, result in record["contenders"].items() if "median" in result}
        cells = [report.duration(costs.pop(who)) if who in costs else "" for who in ("rollick", "sb3")]
        peer = min(costs, key=costs.get, default=None)
        best = f"{NAMES.get(peer, peer)}: {report.duration(costs[peer])}" if peer else ""
        wins = peer in record["ratios"] and record["ratios"][peer]["median"] < 1
        lines.append([LOOPS[name], *cells, f"**{best}**" if wins else best])
    return report.table(["Work", "rollick", "Stable-Baselines3", "The fastest peer that we timed"], lines)


def commands_table(entries, titles=COMMANDS):
    """Return a line for each measurement of the whole command."""
    lines = []
    for name, title in titles.items():
        row, record = entries[name]
        costs = {
            who: report.cost(row, result) for who, result in (record["contenders"] if record else {}).items()
        }
        ours = costs.pop("rollick", "")
        peers = "; ".join(f"{NAMES.get(who, who)}: {text}" for who, text in costs.items())
        leads = "; ".join(_lead([found["median"]]) for found in (record["ratios"] if record else {}).values())
        goals = [f"{ratio:g}×" for ratio in row.targets.values()]
        goals += [f"{bound} {row.unit}" for bound in report.bounds_text(row)]
        line = [
            title,
            ours,
            peers,
            leads,
            ", ".join([*goals, report.emphasized(report.verdict(row, record))]),
        ]
        lines.append([text.replace("/command", "") for text in line])
    return report.table(["Work", "rollick", "Beside", "Its cost over rollick's", "Target"], lines)


def families_table(entries):
    """Return a line for each family of rows."""
    lines = []
    for title, patterns in FAMILIES.items():
        members = [entry for name, entry in entries.items() if report.matches(name, patterns)]
        verdicts = [report.verdict(*entry) for entry in members]
        lines.append([title, _leads(record for _, record in members), report.tally(verdicts)])
    return report.table(["Family", "rollick's speed", "Rows"], lines)


def gpu_table(records):
    """Return the cost of a frame in each training loop that has run on a GPU."""
    columns = {"rollick": "With `--cuda-graph`", "no graphs": "Without", "one core": "On one CPU core"}
    columns["sb3"] = "Stable-Baselines3 on the GPU"
    lines = []
    for name in filter(records.get, LOOPS):
        results = records[name]["contenders"]
        costs = [report.duration(results[who]["median"]) if who in results else "" for who in columns]
        lines.append([LOOPS[name], *costs])
    return report.table(["Work", *columns.values()], lines)


def _on(device, row):
    return replace(row, targets=targets_on(device, row.targets)) if row.targets else row


def full_tables(areas, saved):
    """Return every row, by device and area. Off the CPU, only the rows that have run are listed."""
    parts = []
    for device, results in saved.items():
        tables, verdicts = [], []
        for area, rows in areas.items():
            entries = list(_entries(rows, results["rows"]).values())
            if device != "cpu":
                entries = [(_on(device, row), record) for row, record in entries if record]
            verdicts += [report.verdict(*entry) for entry in entries]
            if entries:
                lines = [report.cells(*entry) for entry in entries]
                tables += [f"### {area}", report.table(report.COLUMNS, lines)]
        parts += [
            f"## On `{device}`",
            results["machine"],
            f"{len(verdicts)} rows: {report.tally(verdicts)}.",
            *tables,
        ]
    return "\n\n".join(parts)


def write(areas):
    """Write the pages' tables from the saved results and today's targets."""
    saved = _load()
    report.write_between_markers(DOCS / "benchmarks.md", full_tables(areas, saved))
    if "cuda" in saved:
        text = f"{gpu_table(saved['cuda']['rows'])}\n\nMeasured on {saved['cuda']['machine']}"
        report.write_between_markers(DOCS / "performance.md", text, "gpu")
    if DEVICE == "cpu":
        entries = _entries([row for rows in areas.values() for row in rows], saved["cpu"]["rows"])
        tables = {"loops": loops_table, "commands": commands_table, "families": families_table}
        for marker, make in tables.items():
            report.write_between_markers(DOCS / "performance.md", make(entries), marker)
        report.write_between_markers(ROOT / "README.md", headlines_table(entries), "headlines")
        report.write_between_markers(DOCS / "results.md", commands_table(entries, LANDINGS), "landings")
        report.write_between_markers(
            DOCS / "performance.md", f"Measured on {saved['cpu']['machine']}", "machine"
        )
