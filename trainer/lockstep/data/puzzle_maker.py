import runpy

if __name__ == "__main__":
    runpy.run_module("lockstep.recipes.data.puzzle_maker", run_name="__main__")
