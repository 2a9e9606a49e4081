"""The rules by which an env's specs become an agent. A saved run keeps the revision that it was trained with."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Revision:
    """The defaults are today's rules."""

    clips_normalized_values: bool = False
    """Standardised observations and rewards are cut off at ±10."""
    squares_priorities: bool = False
    """Replay goes by a loss's ``td_error`` as it is, also where that is the error's square."""
    joins_action_parts: bool = False
    """An action of several discrete parts is one choice among all combinations, and so is its mask."""
    ignores_env_masks: bool = False
    """Masks in ``info`` and from ``action_masks()`` are not read."""
    hides_counters_by_name: bool = False
    """An observation called ``step_count``, ``episode_reward`` or ``is_init`` is hidden, whoever wrote it."""
    ignores_observation_ranges: bool = False
    """Bytes in a picture's shape are a picture whatever their range, and no range is shifted towards 0."""
    distrusts_large_bounds: bool = False
    """An action with a bound of a million or more counts as unbounded, and is centred on 0."""
    allows_env_statistics: bool = False
    """An env may standardise its own observations, though evaluation then starts its statistics afresh."""
    standardizes_flags: bool = False
    """One-hot indices and flags are standardised too, which makes a rare one huge."""
    shows_raw_atari_frames: bool = False
    """Atari runs at a frame skip of 1, with none of the standard protocol."""


REVISIONS = {
    1: Revision(*[True] * len(fields(Revision))),
    2: Revision(standardizes_flags=True),
    3: Revision(),
}
LATEST_REVISION = max(REVISIONS)
