"""raymesh's benchmarks. `python -m benchmarks` lists them.

A benchmark is one file here, or one folder, whose name has no leading underscore. It has:

- A docstring. The list shows its first line, and `--help` shows all of it.
- `run(*, option=default, ...)`, which checks its results and gives its figures to `report`. Each
  keyword is an option of the command. A tuple is a list with commas, and a bool is a flag.
- `QUICK`, the options that make it tiny. Where it can't be made quick, this is the reason why.

If `run` has a first parameter named `mesh`, it gets a mesh on one node, or on two test hosts if its
`hosts` option is set. It must close its groups, since quick runs share that mesh. The optional
`NODE_OPTIONS` go to the nodes of a full run, and `CHOICES` maps an option to its valid values.
"""
