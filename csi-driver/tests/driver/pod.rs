//! A shell that stands for a pod's job, and does all of a test's work on a mount.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{ChildStdin, ChildStdout, Command, Stdio};

use crate::processes::Processes;

const END: &str = "end of output, status ";

pub struct Pod {
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl Pod {
    /// Its working directory is `volume`, and its user and its group are both `id`.
    pub fn start(processes: &Processes, volume: &Path, id: u32) -> Self {
        let mut shell = Command::new("sh");
        shell.uid(id).gid(id).env("VOLUME", volume).env("LC_ALL", "C").current_dir("/");
        shell.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut pod = processes.start(&format!("pod {}", processes.count()), &mut shell, |child| {
            let output = BufReader::new(child.stdout.take().unwrap());
            Self { input: child.stdin.take().unwrap(), output }
        });
        pod.run(r#"exec 2>&1; cd "$VOLUME""#);
        pod
    }

    pub fn begin(&mut self, script: &str) {
        writeln!(self.input, "{script}\necho \"{END}$?\"").unwrap();
    }

    /// The output of the script that was begun, as an error if it failed.
    pub fn finish(&mut self) -> Result<String, String> {
        let mut output = String::new();
        loop {
            assert_ne!(self.output.read_line(&mut output).unwrap(), 0, "the pod died: {output}");
            if let Some((said, status)) = output.split_once(END) {
                let said = said.trim().to_owned();
                return if status.trim() == "0" { Ok(said) } else { Err(said) };
            }
        }
    }

    #[track_caller]
    pub fn run(&mut self, script: &str) -> String {
        self.begin(script);
        self.finish().unwrap()
    }

    #[track_caller]
    pub fn fails(&mut self, script: &str, with: &str) {
        self.begin(script);
        let said = self.finish().unwrap_err();
        assert!(said.contains(with), "{said}");
    }
}
