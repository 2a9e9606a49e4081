"""The classic control problems, for one instance each, with the constants of Gymnasium's versions."""

from math import cos, pi, sin

import numpy as np

Vector = np.ndarray
Rates = tuple[float, float, float, float]
Random = np.random.Generator

TRACK_END, FALLEN_ANGLE = 2.4, 12 * 2 * pi / 360
ACROBOT_SPEEDS = (4 * pi, 9 * pi)


def reset_cart_pole(state: Vector, random: Random) -> None:
    for index in range(4):
        state[index] = random.uniform(-0.05, 0.05)


def step_cart_pole(state: Vector, action: int, random: Random) -> tuple[float, bool]:
    """Barto, Sutton and Anderson (1983), without friction, by Euler's method."""
    position, speed, angle, spin = state[0], state[1], state[2], state[3]
    mass, pole_mass, half_length, dt = 1.1, 0.1, 0.5, 0.02
    sine, cosine = sin(angle), cos(angle)
    push = ((10.0 if action == 1 else -10.0) + pole_mass * half_length * spin**2 * sine) / mass
    turning = (9.8 * sine - cosine * push) / (half_length * (4 / 3 - pole_mass * cosine**2 / mass))
    state[0] = position + dt * speed
    state[1] = speed + dt * (push - pole_mass * half_length * turning * cosine / mass)
    state[2] = angle + dt * spin
    state[3] = spin + dt * turning
    return 1.0, abs(state[0]) > TRACK_END or abs(state[2]) > FALLEN_ANGLE


def reset_pendulum(state: Vector, random: Random) -> None:
    state[0] = random.uniform(-pi, pi)
    state[1] = random.uniform(-1.0, 1.0)


def step_pendulum(state: Vector, action: Vector, random: Random) -> tuple[float, bool]:
    angle, spin, torque = state[0], state[1], min(max(action[0], -2.0), 2.0)
    from_upright = (angle + pi) % (2 * pi) - pi
    state[1] = min(max(spin + (15.0 * sin(angle) + 3.0 * torque) * 0.05, -8.0), 8.0)
    state[0] = angle + state[1] * 0.05
    return -(from_upright**2 + 0.1 * spin**2 + 0.001 * torque**2), False


def observe_pendulum(state: Vector, observation: Vector) -> None:
    observation[0], observation[1], observation[2] = cos(state[0]), sin(state[0]), state[1]


def reset_acrobot(state: Vector, random: Random) -> None:
    for index in range(4):
        state[index] = np.float32(random.uniform(-0.1, 0.1))


def step_acrobot(state: Vector, action: int, random: Random) -> tuple[float, bool]:
    """Sutton and Barto (1998, section 11.3), for links of unit length, mass and inertia, by one Runge-Kutta step."""
    torque, dt = action - 1.0, 0.2

    def rates(earlier: Rates, time: float) -> Rates:
        upper, lower = state[0] + time * earlier[0], state[1] + time * earlier[1]
        upper_spin, lower_spin = state[2] + time * earlier[2], state[3] + time * earlier[3]
        whole_inertia, shared_inertia = 3.5 + cos(lower), 1.25 + 0.5 * cos(lower)
        lower_pull = 4.9 * sin(upper + lower)
        upper_pull = (
            lower_pull + 14.7 * sin(upper) - (0.5 * lower_spin + upper_spin) * lower_spin * sin(lower)
        )
        lower_turning = (
            torque
            + shared_inertia / whole_inertia * upper_pull
            - 0.5 * upper_spin**2 * sin(lower)
            - lower_pull
        ) / (1.25 - shared_inertia**2 / whole_inertia)
        return (
            upper_spin,
            lower_spin,
            -(shared_inertia * lower_turning + upper_pull) / whole_inertia,
            lower_turning,
        )

    first = rates((0.0, 0.0, 0.0, 0.0), 0.0)
    second = rates(first, dt / 2)
    third = rates(second, dt / 2)
    fourth = rates(third, dt)
    for index in range(4):
        state[index] += dt / 6 * (first[index] + 2 * second[index] + 2 * third[index] + fourth[index])
    for link in range(2):
        state[link] = (state[link] + pi) % (2 * pi) - pi
        state[2 + link] = min(max(state[2 + link], -ACROBOT_SPEEDS[link]), ACROBOT_SPEEDS[link])
    is_up = -cos(state[0]) - cos(state[0] + state[1]) > 1.0
    return (0.0 if is_up else -1.0), is_up


def observe_acrobot(state: Vector, observation: Vector) -> None:
    for link in range(2):
        observation[2 * link], observation[2 * link + 1] = cos(state[link]), sin(state[link])
        observation[4 + link] = state[2 + link]


def reset_mountain_car(state: Vector, random: Random) -> None:
    state[0] = random.uniform(-0.6, -0.4)


def step_mountain_car(state: Vector, action: int, random: Random) -> tuple[float, bool]:
    """Moore (1990)."""
    speed = min(max(state[1] + ((action - 1) * 0.001 - 0.0025 * cos(3 * state[0])), -0.07), 0.07)
    state[0] = position = min(max(state[0] + speed, -1.2), 0.6)
    state[1] = max(speed, 0.0) if position == -1.2 else speed
    return -1.0, position >= 0.5 and speed >= 0


def step_mountain_car_continuous(state: Vector, action: Vector, random: Random) -> tuple[float, bool]:
    force = min(max(action[0], -1.0), 1.0)
    speed = min(max(state[1] + (force * 0.0015 - 0.0025 * cos(3 * state[0])), -0.07), 0.07)
    position = min(max(state[0] + speed, -1.2), 0.6)
    # Gymnasium keeps this one's state in float32.
    state[0], state[1] = np.float32(position), np.float32(max(speed, 0.0) if position == -1.2 else speed)
    has_arrived = position >= 0.45 and speed >= 0
    return 100.0 * has_arrived - 0.1 * action[0] ** 2, has_arrived
