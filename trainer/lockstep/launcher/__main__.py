import sys
from pathlib import Path

from lockstep.agent import entry
from lockstep.launcher.ranks import ScriptRanks

if __name__ == "__main__":
    parser, end = entry.new_parser(), sys.argv.index("--")
    parser.add_argument("--scratch", type=Path, required=True, help="for states; best in memory")
    options, command = parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]
    sys.exit(entry.run(options, lambda given: ScriptRanks(given, command, options.scratch)))
