"""The leader: it decides the rounds, counts the failures and says how the job is going."""
