name: balanced
