"""An operations task, from check to ONNX: Dict observations, masked orders, and a cost in ``info``.

In this folder:

    rollick check py:warehouse:Warehouse
    rollick train ppo py:warehouse:Warehouse --env-kwargs products=6 --info-keys cost --gamma 0.9 --out runs/warehouse
    rollick eval runs/warehouse --trust
    rollick export runs/warehouse runs/warehouse.onnx
"""

import gymnasium
import numpy as np
from gymnasium import spaces

ROOM, ORDER_SIZES, DAYS = 12, np.array([0, 2, 4, 6, 8]), 28
BUSYNESS = np.array([0.5, 0.6, 0.8, 1.0, 1.5, 2.0, 0.6])  # of each weekday


class Warehouse(gymnasium.Env):
    """Each morning, order some of each product for the next day. A sale earns 1, and stock and deliveries cost."""

    def __init__(self, products=3):
        self.mean_demand = np.linspace(1, 3, products)
        units = spaces.Box(0, ROOM, (products,), np.float32)
        self.observation_space = spaces.Dict({"stock": units, "weekday": spaces.Discrete(7)})
        self.action_space = spaces.MultiDiscrete([len(ORDER_SIZES)] * products)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = self.np_random.integers(0, 5, self.action_space.shape)
        self.day, self.cost, self.sold, self.wanted = 0, 0.0, 0, 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_masks().reshape(len(action), -1)[np.arange(len(action)), action].all()
        wanted = self.np_random.poisson(self.mean_demand * BUSYNESS[self.day % 7])
        sold = np.minimum(self.stock, wanted)
        cost = 0.1 * (self.stock - sold).sum() + 0.5 * np.count_nonzero(action)
        self.stock = self.stock - sold + ORDER_SIZES[action]
        self.day, self.cost = self.day + 1, self.cost + cost
        self.sold, self.wanted = self.sold + sold.sum(), self.wanted + wanted.sum()
        info = {"cost": self.cost, "is_success": self.sold >= 0.85 * self.wanted}
        return self.observe(), float(sold.sum() - cost), False, self.day == DAYS, info

    def observe(self):
        return {"stock": self.stock.astype(np.float32), "weekday": self.day % 7}

    def action_masks(self):
        """One flag for each order size of each product: nothing is ordered that might not fit."""
        return (self.stock[:, None] + ORDER_SIZES <= ROOM).ravel()
