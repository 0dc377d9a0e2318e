name: round_robin
