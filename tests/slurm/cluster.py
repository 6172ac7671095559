"""A SLURM cluster of one node, with its own configuration, key and folders, on the loopback interface."""

import getpass
import ipaddress
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4096
PartitionName=all Nodes=localhost Default=YES State=UP
"""


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        outside = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        self.environment = {**outside, "SLURM_CONF": str(folder / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}

    def run(self, *words):
        done = subprocess.run(words, env=self.environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def job(self, number):
        fields = self.run("scontrol", "--oneliner", "show", "job", number).split()
        return dict(field.split("=", 1) for field in fields if "=" in field)

    def wait_until(self, condition, seconds=600):
        deadline = time.monotonic() + seconds
        while not condition():
            logs = (log.read_text()[-2000:] for log in self.folder.glob("*.log"))
            assert time.monotonic() < deadline, "\n".join(logs)
            time.sleep(0.5)

    @contextmanager
    def daemon(self, name, *words):
        program = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, f"{name} is missing: apt-get install slurmctld slurmd slurm-client munge"
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen([program, *words], env=self.environment, cwd=self.folder, stdout=log, stderr=log)
        try:
            yield
        finally:
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def cancel_jobs(self):
        for number in self.run("squeue", "--noheader", "--format=%i").split():
            self.run("scancel", number)
        self.wait_until(lambda: not self.run("squeue", "--noheader"), 60)


@contextmanager
def running_cluster():
    host = socket.gethostname()
    address = socket.gethostbyname(host)  # SLURM's daemons listen there.
    # torch's rendezvous listens on every interface.
    assert all(name == "lo" or not up.isup for name, up in psutil.net_if_stats().items()), "Run `make test-slurm`."
    assert ipaddress.ip_address(address).is_loopback, f"{host} is {address}: give it a loopback address in /etc/hosts"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))  # A socket's path is short.
        folder.chmod(0o755)
        for name in ("state", "spool"):
            (folder / name).mkdir()
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        controller_port, node_port = _free_ports(2)
        settings = {"host": host.partition(".")[0], "user": getpass.getuser(), "folder": folder}
        text = CONFIGURATION.format(controller_port=controller_port, node_port=node_port, **settings)
        (folder / "slurm.conf").write_text(text)

        cluster = Cluster(folder)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        stack.enter_context(cluster.daemon("munged", "--foreground", f"--socket={folder}/munge.socket", *files))
        cluster.wait_until((folder / "munge.socket").exists, 30)
        stack.enter_context(cluster.daemon("slurmctld", "-D"))
        stack.enter_context(cluster.daemon("slurmd", "-D", "-N", "localhost"))
        cluster.wait_until(lambda: cluster.run("sinfo", "--noheader", "--format=%T") == "idle", 60)
        stack.callback(cluster.cancel_jobs)
        yield cluster


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
