//! A real Slurm on a [`Cluster`]: the controller on host 0, and a node of 32 make-believe CPUs and 4 GPUs on each host.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use tempfile::TempDir;

use crate::{Cluster, Job, Running, Scratch, have, wait_until};

pub struct Slurm {
    /// Dropping these ends them.
    daemons: Vec<Running>,
    pub cluster: Cluster,
    /// Not among the build's files, since a socket's path must be short.
    folder: TempDir,
}

impl Slurm {
    pub fn start(group: &str, hosts: usize) -> Option<Slurm> {
        have(group, &["srun", "/usr/sbin/slurmctld", "/usr/sbin/slurmd", "/usr/sbin/munged"]).then_some(())?;
        let mut slurm = Slurm {
            daemons: Vec::new(),
            cluster: Cluster::new(group, hosts)?,
            folder: TempDir::new().unwrap(),
        };
        fs::set_permissions(&slurm.folder, fs::Permissions::from_mode(0o755)).unwrap();
        let folder = slurm.folder.path().display().to_string();
        let mut settings = format!(
            "ClusterName=test\nSlurmctldHost=node0({})\nSlurmUser=root\nAuthType=auth/munge\nAuthInfo=socket={folder}/munge\n\
             TmpFS={folder}/tmp-%n\nStateSaveLocation={folder}/state\nSlurmdSpoolDir={folder}/spool-%n\n\
             SlurmctldPidFile={folder}/controller.pid\nSlurmdPidFile={folder}/%n.pid\nProctrackType=proctrack/linuxproc\n\
             SlurmdParameters=config_overrides\nSelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\n\
             GresTypes=gpu\nSchedulerParameters=sched_interval=1,batch_sched_delay=0\n\
             PartitionName=all Nodes=ALL Default=YES\n",
            Cluster::address(0, "mgmt")
        );
        for host in 0..hosts {
            fs::create_dir(format!("{folder}/tmp-node{host}")).unwrap();
            settings += &format!(
                "NodeName=node{host} NodeAddr={} CPUs=32 Gres=gpu:4\n",
                Cluster::address(host, "mgmt")
            );
        }
        fs::write(format!("{folder}/slurm.conf"), settings).unwrap();
        for gpu in 0..4 {
            Job::new("mknod")
                .args([&format!("{folder}/gpu{gpu}"), "c", "240", &gpu.to_string()])
                .run()
                .healthy();
        }
        fs::write(format!("{folder}/gres.conf"), format!("Name=gpu File={folder}/gpu[0-3]\n")).unwrap();
        // Nothing here uses control groups, but slurmd would look for them.
        fs::write(format!("{folder}/cgroup.conf"), "CgroupPlugin=cgroup/v1\n").unwrap();
        Job::new("/usr/sbin/mungekey").args(["-c", "-k", &format!("{folder}/key")]).run().healthy();
        let files = ["key-file=@/key", "socket=@/munge", "pid-file=@/munge.pid", "seed-file=@/seed"];
        let munge = Job::new("/usr/sbin/munged").args(["-F", "-f"]);
        slurm.daemons.push(munge.args(files.map(|file| format!("--{}", file.replace('@', &folder)))).start());
        assert!(wait_until(Duration::from_secs(20), || slurm.folder.path().join("munge").exists()));
        slurm.daemons.push(slurm.on(0, "/usr/sbin/slurmctld").arg("-D").start());
        let answers = || slurm.on(0, "ss").arg("-Hltn").run().stdout.contains(":6817 ");
        assert!(wait_until(Duration::from_secs(30), answers), "{}", slurm.logs());
        for host in 0..hosts {
            slurm.daemons.push(slurm.on(host, "/usr/sbin/slurmd").arg("-D").start());
        }
        let all_idle = || slurm.on(0, "sinfo").args(["-hNo", "%t"]).run().stdout == "idle\n".repeat(hosts);
        assert!(wait_until(Duration::from_secs(30), all_idle), "{}", slurm.logs());
        Some(slurm)
    }

    pub fn on(&self, host: usize, program: &str) -> Job {
        self.cluster.on(host, program).env("SLURM_CONF", self.folder.path().join("slurm.conf"))
    }

    /// A line of shell on host 0, after `hawser env`. Arguments that are added become `$1` and so on.
    pub fn shell(&self, line: &str) -> Job {
        let job = self.on(0, "bash").arg("-c").arg(format!("eval \"$(\"$0\" env)\"; {line}"));
        job.arg(crate::prefix().join("bin/hawser"))
    }

    /// Runs `script` under `sbatch` with these options, after `hawser env`, and returns its sorted output.
    #[track_caller]
    pub fn batch(&self, options: &str, script: &str) -> Vec<String> {
        let scratch = Scratch::default();
        // Slurm reads its options only before the first command.
        let (head, rest): (Vec<&str>, Vec<&str>) =
            script.lines().partition(|line| line.starts_with("#SBATCH"));
        let start = ["set -e", "finish() { echo $? >status; }", "trap finish EXIT"];
        scratch.script("job", &[&head[..], &start, &rest].concat().join("\n"));
        // The job's processes carry this command's mark, and so last only as long as it is kept.
        let mut submitted =
            self.shell(&format!("sbatch -Q -o log {options} job")).directory(scratch.path()).start();
        assert_eq!(submitted.wait().status, 0, "{}", submitted.stderr());
        let read = |name| fs::read_to_string(scratch.path().join(name)).unwrap_or_default();
        wait_until(Duration::from_secs(60), || !read("status").is_empty());
        assert_eq!(read("status"), "0\n", "{}", read("log"));
        let mut lines = Vec::from_iter(read("log").lines().map(String::from));
        lines.sort();
        lines
    }

    fn logs(&self) -> String {
        self.daemons.iter().map(Running::stderr).collect()
    }
}
