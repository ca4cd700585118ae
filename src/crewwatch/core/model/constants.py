"""Values that the whole model shares."""

import math

# The time of something that has not happened. It is earlier than any real time.
NEVER = -math.inf
# Stands where a task's id would, for the processes of a run's leader.
LEADER = ""
# In a conversation, the task of the agent that was prompted. Each subagent is another.
MAIN = "agent"
# Files that describe one event change up to a few hundred milliseconds apart, so rules wait this long for all of them.
GRACE = 1.0
# A dead run that last wrote this long before watching began is a leftover, not an incident.
LONG_DEAD = 15 * 60.0
# A job that put off a call for approval has this long to be resumed before it is announced.
RESUME_WAIT = 15.0
MAX_TASKS = 4000
# No real run has this many workers, models or problems. The limit bounds the memory that a broken one can take.
MAX_KEPT = 256
