"""What ranks, agents and the leader tell each other: messages, and a rank's heartbeat."""
