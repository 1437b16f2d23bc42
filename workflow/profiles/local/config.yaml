cores: all
# The default scheduler starts a solver before each job, which costs more than it saves here.
scheduler: greedy
rerun-incomplete: true
show-failed-logs: true
# Not `rules`, which would hide failed jobs too.
quiet: [host]
