"""Running users' code in worker processes, where it can neither hang, end nor outlive the job.

A rank holds a `Worker` (worker.py). That starts a keeper process (keeper.py), which forks the
process that imports and calls the code (serving.py). They talk in messages.py's classes. sources.py
finds the code, and seeding.py makes its random numbers repeatable. program.py runs a whole program
under a keeper. Nothing here knows what the code is for.

Calls that must not wait for each other run in forks of a worker. fork_pool.py is the rank's side of
those, and fork_serving.py their own. inherited.py finds what a fork must not share with the
others, and remote.py lets a worker use an object that lives in a fork.
"""
