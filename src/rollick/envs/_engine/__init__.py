"""What runs below every env: steppers, episodes and the one rollout loop."""
