import sys

from lockstep.agent import entry
from lockstep.agent.recipe_ranks import RecipeRanks

if __name__ == "__main__":
    # A newer operator may pass options that this version does not know.
    sys.exit(entry.run(entry.new_parser().parse_known_args()[0], RecipeRanks))
