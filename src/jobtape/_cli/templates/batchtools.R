jobtape = unname(Sys.which("jobtape"))
if (!nzchar(jobtape)) stop("jobtape is not on PATH")

# Each bplapply or batchMap writes its function anew, so that file's time tells one call from the next.
job = resources$jobtape.job
if (is.null(job)) {
  began = file.mtime(file.path(file.dir, "user.function.rds"))
  job = if (is.na(began)) paste0("batchtools-", basename(file.dir)) else
    paste0("bplapply-", sub(".", "-", format(began, "%Y%m%d-%H%M%OS4"), fixed = TRUE))
}
# A node's refusal would be deleted with the registry, unread.
if (length(job) != 1 || grepl("[/@[:cntrl:]]|^ *$|^last$", job)) {
  stop("jobtape.job must be one name, with no / or @, and not 'last'")
}

# Asked once for a call's jobs, and again after a minute.
known = getOption("jobtape.bad.hosts")
if (!identical(known$job, job) || difftime(Sys.time(), known$time, units = "secs") > 60) {
  errors = tempfile()
  said = suppressWarnings(system2(jobtape, c("nodes", "--bad"), stdout = TRUE, stderr = errors))
  # The first job makes the store's folder.
  for (line in grep("no such folder", readLines(errors), value = TRUE, invert = TRUE)) message(line)
  unlink(errors)
  known = list(job = job, time = Sys.time(), hosts = usable(unlist(strsplit(said, ",", fixed = TRUE))))
  options(jobtape.bad.hosts = known)
}
bad = known$hosts

for (name in c("walltime", "ncpus")) {
  if (length(resources[[name]]) && !is.numeric(resources[[name]])) stop("the resource ", name, " must be a number")
}

directive = function(format, value) {
  if (length(value) && all(nzchar(value))) paste0(sprintf(format, value), "\n", collapse = "") else ""
}
whole = function(number) if (length(number)) sprintf("%.0f", ceiling(number))
memory = if (is.numeric(resources$memory)) whole(resources$memory) else resources$memory
threads = c(OMP = resources$omp.threads, OPENBLAS = resources$blas.threads, MKL = resources$blas.threads)

# The job's file is an argument, so that all tasks are one program, and hosts can be compared.
command = paste("Rscript -e 'batchtools::doJobCollection(commandArgs(TRUE))'", shQuote(uri))
task = paste0(jobs$job.id[1L], if (array.jobs) sprintf(".a$%s", array.var))

# This runs as bplapply ends, before its registry and logs are deleted. It tells jobtape how the call went.
report = function(link, call, earlier_error) {
  is_ok = if (!is.null(call$res)) BiocParallel::bpok(call$res)
  errors = unlist(lapply(utils::head(which(!as.logical(is_ok)), 100), function(at) {
    said = sprintf("Error in element %d: %s", at, conditionMessage(call$res[[at]]))
    if (!inherits(call$res[[at]], "unevaluated_error")) strsplit(said, "\n", fixed = TRUE)
  }))
  jobs = as.data.frame(call$registry$status)
  task = paste0(jobs$job.id[match(jobs$job.hash, jobs$job.hash)], sub("_", ".a", sub("^[^_]*", "", jobs$batch.id)))
  log = ifelse(is.na(jobs$log.file), paste0(jobs$job.hash, ".log"), jobs$log.file)
  dead = sprintf("dead\t%s\t%s\t%s", task, jobs$batch.id, file.path(path.expand(call$registry$file.dir), "logs", log))
  dead = unique(dead[!is.na(jobs$batch.id) & (is.na(jobs$done) | !is.na(jobs$error))])
  # Nothing else explains a call that the scheduler refused.
  if (!length(c(is_ok, dead)) && geterrmessage() != earlier_error) errors = strsplit(geterrmessage(), "\n")[[1]]
  state = if (length(is_ok) && all(is_ok)) "succeeded" else "failed"
  writeLines(c(dead, sprintf("error\t%s", errors), paste0("end\t", state)), link, useBytes = TRUE)
}
environment(report) = baseenv()

# The call gets a task of its own, so the job runs until bplapply ends, and fails if that does.
is_bplapply = function(frame) {
  identical(environmentName(topenv(frame)), "BiocParallel") && all(c("registry", "ids") %in% names(frame))
}
call = Find(is_bplapply, sys.frames(), right = TRUE)
if (!is.null(call) && is.null(call$jobtape.link)) {
  call$jobtape.link = pipe(paste("exec", shQuote(jobtape), "bplapply", scheduler, "--", shQuote(job)), "w")
  at_exit = bquote({
    try(.(report)(jobtape.link, .(call), .(geterrmessage())))
    try(close(jobtape.link))
  })
  do.call(on.exit, list(at_exit, add = TRUE, after = FALSE), envir = call)
  setup = unlist(strsplit(as.character(resources$setup), "\n", fixed = TRUE))
  writeLines(c(sprintf("setup\t%s", setup), "begin"), call$jobtape.link)
  flush(call$jobtape.link)
}
