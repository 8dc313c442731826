//! Builds the suite's programs from what its `Makefile.am` files say, which is many times quicker than its
//! own `configure` and libtool, and builds only what is to run.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};

use crate::Options;
use crate::testlist::Line;

/// What `configure` would find on 64-bit Linux, for an MPI that is held to the standard alone.
const FOUND: &str = "USE_STRICT_MPI STDC_HEADERS F77_NAME_LOWER_USCORE USE_LONG_DOUBLE_COMPLEX MPIO_USES_MPI_REQUEST \
    HAVE_DLFCN_H HAVE_DOUBLE__COMPLEX HAVE_FLOAT__COMPLEX HAVE_FORTRAN_BINDING HAVE_GETRUSAGE HAVE_H_ADDR_LIST \
    HAVE_INTTYPES_H HAVE_LIMITS_H HAVE_LONG_DOUBLE HAVE_LONG_DOUBLE__COMPLEX HAVE_LONG_LONG HAVE_MEMORY_H HAVE_MEMSET \
    HAVE_MPI_INTEGER16 HAVE_MPI_IO HAVE_MPI_SPAWN HAVE_MPI_WIN_CREATE HAVE_PTHREAD_H HAVE_STDARG_H HAVE_STDINT_H HAVE_STDLIB_H HAVE_STRDUP \
    HAVE_STRINGS_H HAVE_STRING_H HAVE_SYS_RESOURCE_H HAVE_SYS_STAT_H HAVE_SYS_TIME_H HAVE_SYS_TYPES_H HAVE_UNISTD_H \
    HAVE_USLEEP HAVE__BOOL POINTERINT_t=long SIZEOF_INT=4 SIZEOF_LONG=8 SIZEOF_LONG_LONG=8 SIZEOF_MPI_OFFSET=8 \
    SIZEOF_SHORT=2 SIZEOF_VOID_P=8 THREAD_PACKAGE_NAME=THREAD_PACKAGE_POSIX";

const TWO_DEEP: &str = "include/below";

pub struct Builder<'a> {
    options: &'a Options,
    suite: PathBuf,
    bin: PathBuf,
    work: PathBuf,
    /// Held while a library is built.
    libraries: Mutex<()>,
}

fn run(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let complaints = String::from_utf8_lossy(&output.stderr);
    let errors =
        complaints.lines().filter(|line| line.contains("rror") || line.contains("undefined")).take(4);
    ensure!(output.status.success(), "    it does not build:\n    {}", Vec::from_iter(errors).join("\n    "));
    Ok(())
}

fn is_c(source: &Path) -> bool {
    source.extension().is_some_and(|ending| ending == "c")
}

fn files_in(folder: &Path, ending: &str) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    Ok(paths.into_iter().filter(|path| path.to_string_lossy().ends_with(ending)).collect())
}

/// The words that a `Makefile.am` assigns to each variable.
fn variables(makefile: &str) -> BTreeMap<String, Vec<String>> {
    let assignment = |line: &str| {
        let (name, words) = line.split_once('=')?;
        Some((name.trim().into(), words.split_whitespace().map(String::from).collect()))
    };
    makefile.replace("\\\n", " ").lines().filter_map(assignment).collect()
}

impl<'a> Builder<'a> {
    pub fn new(options: &'a Options) -> Result<Self> {
        let [suite, bin, work] = [&options.suite, &options.bin, &options.work].map(std::path::absolute);
        let builder = Self { options, suite: suite?, bin: bin?, work: work?, libraries: Mutex::default() };
        // Sources look for these headers one and two folders up from where they are included.
        fs::create_dir_all(builder.work.join(TWO_DEEP))?;
        let defines = FOUND.split_whitespace().map(|name| format!("#define {}\n", name.replace('=', " ")));
        let defines = String::from_iter(defines);
        fs::write(builder.work.join("dtpoolsconf.h"), &defines)?;
        fs::write(builder.work.join("include/mpitestconf.h"), &defines)?;
        Ok(builder)
    }

    pub fn launcher(&self) -> Vec<String> {
        // With no slot to spare, the tests of spawning would pass without trying.
        let (program, options) = match self.options.peer {
            true => ("mpiexec.mpich".into(), &["-usize", "32"][..]),
            false => (self.bin.join("mpirun"), &["--oversubscribe", "-H", "localhost:32"][..]),
        };
        let options = options.iter().chain(self.options.check.then_some(&"--check"));
        [program.display().to_string()].into_iter().chain(options.map(ToString::to_string)).collect()
    }

    /// A compiler for `source`, which runs in `folder`.
    fn compiler(&self, abi: &str, source: &Path, folder: &Path) -> Command {
        let is_c = is_c(source);
        let name = if is_c { "mpicc" } else { "mpifort" };
        let mut command = Command::new(if self.options.peer {
            format!("{name}.mpich").into()
        } else {
            self.bin.join(name)
        });
        command.env("HAWSER_ABI", abi).current_dir(folder).args(["-w", "-pthread", "-I."]);
        command.args(if is_c { &[][..] } else { &["-fallow-argument-mismatch", "-fcray-pointer"] });
        for include in [
            self.work.join("include"),
            self.work.join(TWO_DEEP),
            self.suite.join("include"),
            self.suite.join("dtpools/include"),
        ] {
            command.arg("-I").arg(include);
        }
        command
    }

    /// An archive of some of the suite's helpers.
    fn library(&self, abi: &str, name: &str, sources: Vec<PathBuf>) -> Result<PathBuf> {
        let _alone = self.libraries.lock().expect("no worker panics");
        let folder = self.work.join(abi).join("libraries").join(name);
        let archive = folder.with_extension("a");
        if !archive.exists() {
            fs::create_dir_all(&folder)?;
            run(self.compiler(abi, &sources[0], &folder).args(["-O1", "-c"]).args(&sources))?;
            run(Command::new("ar").arg("rcs").arg(&archive).args(files_in(&folder, ".o")?))?;
        }
        Ok(archive)
    }

    /// They need each other, so they are linked twice.
    fn libraries(&self, abi: &str, line: &Line) -> Result<Vec<PathBuf>> {
        let util =
            |names: &[&str]| Vec::from_iter(names.iter().map(|name| self.suite.join("util").join(name)));
        let own = match line.folder.split('/').find(|part| ["f77", "f90", "f08", "threads"].contains(part)) {
            Some("f77") => vec!["mtest_f77.f", "mtest_single.c"],
            Some("f90") => vec!["mtest_f90.f90", "mtest_single.c"],
            Some("f08") => vec!["mtest_f08.f90", "mtest_single.c"],
            Some(_) => vec!["mtest_thread.c"],
            None => vec!["mtest_single.c"],
        };
        let mut common = util(&["mtest.c", "mtest_common.c", "dtypes.c"]);
        common.extend(files_in(&self.suite.join("dtpools/src"), ".c")?);
        let own = own
            .into_iter()
            .map(|name| self.library(abi, name.split('.').next().unwrap_or(name), util(&[name])));
        own.chain([self.library(abi, "common", common)]).collect()
    }

    /// The suite's makefiles copy some C sources from an older Fortran binding's folder.
    fn source(&self, line: &Line, name: &str) -> PathBuf {
        let within = |folder: String| self.suite.join(folder).join(name);
        let mut copies =
            ["f08", "f90", "f77"].into_iter().map(|older| within(line.folder.replace("f08", older)));
        copies.find(|file| file.exists()).unwrap_or(within(line.folder.clone()))
    }

    /// Returns the folder that the program is in, alone.
    pub fn program(&self, line: &Line) -> Result<PathBuf> {
        let abi = if self.options.peer { "peer" } else { &self.options.abi };
        let (sources, folder) = (self.suite.join(&line.folder), self.work.join(abi).join(line.path()));
        if folder.join(&line.program).exists() {
            return Ok(folder);
        }
        fs::create_dir_all(&folder)?;
        for template in
            [files_in(&sources, ".h.in")?, files_in(&self.suite.join("f77/attr"), ".h.in")?].concat()
        {
            let text = fs::read_to_string(&template)?;
            let text =
                text.replace("@F77_MPI_ADDRESS@", "integer*8").replace("@F77_MPI_OFFSET@", "integer*8");
            fs::write(folder.join(template.file_stem().context("a template has a name")?), text)?;
        }
        let variables = variables(&fs::read_to_string(sources.join("Makefile.am"))?);
        let words = |name: String| {
            variables.get(&name).into_iter().flatten().filter(|word| !word.contains(['$', '@']))
        };
        let own = |what: &str| words(format!("{}_{what}", line.program.replace('-', "_")));
        let ending = words("AM_DEFAULT_SOURCE_EXT".into()).next().map_or(".c", String::as_str);
        let nodist = words(format!("nodist_{}_SOURCES", line.program));
        let mut files = Vec::from_iter(
            own("SOURCES")
                .chain(nodist)
                .filter(|name| !name.ends_with(".h"))
                .map(|name| self.source(line, name)),
        );
        if files.is_empty() {
            files.push(sources.join(format!("{}{ending}", line.program)));
        }
        let mut objects = Vec::new();
        for file in &files {
            let object = folder.join(format!("{}.o", objects.len()));
            let mut compiler = self.compiler(abi, file, &folder);
            compiler.args(line.folder.starts_with("threads").then_some("-DMTEST_USE_THREAD"));
            run(compiler.args(own("CPPFLAGS")).arg("-c").arg(file).arg("-o").arg(&object))?;
            objects.push(object);
        }
        let libraries = self.libraries(abi, line)?;
        let mut linker =
            self.compiler(abi, files.iter().find(|file| !is_c(file)).unwrap_or(&files[0]), &folder);
        run(linker.args(objects).args(&libraries).args(&libraries).args(["-lm", "-o", &line.program]))?;
        Ok(folder)
    }
}
