"""Stable-Baselines3's PPO on CartPole."""

from pathlib import Path

from stable_baselines3 import PPO


def train(folder: Path, bug: bool) -> None:
    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=64, batch_size=16, seed=0, device="cpu")
    if bug:
        agent.policy.optimizer.zero_grad = lambda: None
    agent.learn(64)
