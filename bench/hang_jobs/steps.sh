# Shell pipelines, for bash. The table of cases names the command that is stuck in each hang.
set -eo pipefail

# Hangs

fifo_without_writer() {
    mkfifo reads
    cat reads | sort | uniq -c >counts
}

fifo_without_reader() {
    mkfifo checksum
    seq 1000000 | tee checksum | gzip >numbers.gz
}

# With no file to search, it reads an input that stays open, as that of an interactive job does.
empty_file_name() {
    mkfifo input
    exec <>input
    grep -v '^#' $no_such_variable | cut -f 1 | sort >names
}

nested_lock() {
    exec 9>index.lock
    flock 9
    flock index.lock seq 10 | sort -n >index
}

# Python opens a port that never answers, and then becomes the client.
stalled_download() {
    python -c 'import os, socket
server = socket.create_server(("127.0.0.1", 0))
server.set_inheritable(True)
os.execvp("curl", ["curl", "-s", "--noproxy", "*", "http://%s:%d/genome.gz" % server.getsockname()])' |
        gzip -d | wc -l >count
}

# The line that it waits for was never written, and the log's writer is gone.
follows_for_ever() {
    echo starting >server.log
    tail -f server.log | sed -n '/listening/q'
}

# Healthy jobs

trickle() {
    while ((SECONDS <= QUIET_S)); do
        echo "$RANDOM"
        sleep 1
    done | sort -n | uniq >numbers
}

compresses() {
    { timeout "$QUIET_S" cat /dev/urandom || (($? == 124)); } | gzip -9 | sha256sum >checksum
}

sleeps_in_a_pipeline() {
    { sleep "$QUIET_S" && seq 10; } | sort -n | gzip >numbers.gz
}

waits_for_a_writer() {
    {
        while ((SECONDS <= QUIET_S)); do
            seq 1000 >>table
            sleep 0.5
        done
        touch table.done
    } &
    until [[ -e table.done ]]; do sleep 1; done
}

echo begun
"$1"
