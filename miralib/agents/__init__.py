"""Agents that learn to play the table inside its model. See docs/agents.md."""
