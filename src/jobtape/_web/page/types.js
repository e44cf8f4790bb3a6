/**
 * What the server answers. docs/http.md describes each field.
 *
 * @typedef {object} Job
 * @property {string} job
 * @property {string} user
 * @property {string} state
 * @property {string} name
 * @property {string} command
 * @property {string} start_time
 * @property {number | null} elapsed_s
 * @property {string | null} end_time
 * @property {Record<string, number>} counts
 * @property {boolean} no_driver
 * @property {boolean} confirmed
 * @property {string | null} reason
 * @property {number | null} quiet_s
 *
 * @typedef {{name: string, time: string}} Mark
 * @typedef {Job & {marks: Mark[], version: string}} WholeJob
 *
 * @typedef {object} Overview
 * @property {string} version
 * @property {string[]} states
 * @property {string[]} hosts
 * @property {{name: string[], state: number[], attempts: number[]}} tasks
 * @property {{state: number[], host: number[], start_ms: number[], end_ms: (number | null)[]}} attempts
 *
 * @typedef {object} Attempt
 * @property {number} attempt
 * @property {string} id
 * @property {string} state
 * @property {string} host
 * @property {string} start_time
 * @property {string | null} end_time
 * @property {string} ending
 *
 * @typedef {{task: string, state: string, values: Record<string, string>, reason: string | null, quiet_s?: number, attempts: Attempt[]}} PlainTask
 * @typedef {PlainTask & {picked?: Record<string, string | null>, on_host?: number}} Task
 * @typedef {{name: string, of: "task" | "values" | "picked", sort: string}} Column
 * @typedef {Attempt & {ref: string, job: string, task: string, cause: string, summary: string}} Failure
 * @typedef {{host: string, succeeded: number, failed: number, excluded: boolean, reason: string | null, until: string | null}} Host
 * @typedef {{size: number, gaps: {start: number, end: number, reason: string}[]}} Stream
 * @typedef {{time: string, cpu_seconds: number, memory: number, gpu_percents: (number | null)[], gpu_memory_bytes: number}} Sample
 *
 * @typedef {object} Gpu
 * @property {number} index
 * @property {string} name
 * @property {number | null} memory_bytes
 * @property {number | null} mean_percent
 * @property {{xid: number, time: string}[]} faults
 *
 * @typedef {{median: number | null, p95: number | null, max: number | null}} Spread
 * @typedef {"memory_bytes" | "elapsed_s" | "cores" | "gpu_percent"} Figure
 * @typedef {object} UsageDetails
 * @property {number} tasks
 * @property {{mem_bytes: number | null, time_s: number | null, cpus: number | null}} asked
 * @property {string} options
 * @property {string[]} notes
 * @property {{task: string[]} & Record<Figure, (number | null | (number | null)[])[]>} each
 * @typedef {UsageDetails & Record<Figure, Spread>} Usage
 *
 * @typedef {{function: string, file: string | null, line: number | null, own: boolean}} Frame
 * @typedef {{summary: string, tasks: string[], program: string, odd: boolean, frames: Frame[]}} StackGroup
 * @typedef {{groups: StackGroup[], time: string | null, stalled: boolean, hung: boolean, notes: string[]}} Stacks
 *
 * @typedef {object} TapeDetails
 * @property {string} ref
 * @property {string} job
 * @property {string} task
 * @property {string} user
 * @property {string} cwd
 * @property {string[]} command
 * @property {string | null} message
 * @property {boolean} complete
 * @property {Record<string, string>} values
 * @property {Record<string, string>} environment
 * @property {{scheduler: string, job_id: string} | null} placement
 * @property {Record<string, Stream>} streams
 * @property {string | null} ready_time
 * @property {Record<string, number> | null} ready_cursors
 * @property {Mark[]} marks
 * @property {Attempt[]} attempts
 * @property {Sample[]} samples
 * @property {Gpu[]} gpus
 * @property {number | null} quiet_s
 * @property {number | null} cpu_seconds
 * @property {number | null} peak_memory
 * @property {number | null} memory_limit
 * @property {number | null} oom_kills
 * @typedef {Attempt & TapeDetails} Tape
 *
 * @typedef {object} Evidence
 * @property {string} source
 * @property {string} text
 * @property {string[]} before
 * @property {string[]} after
 * @property {string | null} note
 * @property {string | null} ref
 * @property {string | null} stream
 * @property {number | null} cursor
 *
 * @typedef {object} Finding
 * @property {string} cause
 * @property {string} summary
 * @property {string} advice
 * @property {string} spread
 * @property {string | null} place
 * @property {boolean} recovered
 * @property {boolean} consequence
 * @property {string[]} tasks
 * @property {Evidence[]} evidence
 * @property {number} unread_bytes
 *
 * @typedef {{job: string, name: string, sampled: boolean, finding: Finding}} FailedJob
 * @typedef {{cause: string, summary: string, hosts: string[], jobs: FailedJob[]}} SharedCause
 * @typedef {Job & {recorded: boolean, cause: string | null}} ReviewedJob
 * @typedef {{jobs: ReviewedJob[], causes: SharedCause[], notes: string[]}} Review
 *
 * @typedef {"bold" | "dim" | "italic" | "underline" | "inverse" | "match"} Switch
 * @typedef {{text: string, fg?: number | string, bg?: number | string} & Partial<Record<Switch, boolean>>} Span
 * @typedef {{stream: string, start: number, end: number, time_us: number, row: number, spans?: Span[], gap?: string, erased?: boolean}} Line
 *
 * @typedef {object} Page
 * @property {Line[]} lines
 * @property {Line[]} open
 * @property {Line[]} redraws
 * @property {number[]} moves
 * @property {(number | null)[]} open_rows
 * @property {number[]} [middle]
 * @property {number[]} start
 * @property {number[]} end
 * @property {number[]} sizes
 * @property {boolean} at_end
 * @property {string} state
 *
 * @typedef {{stream: string, cursor: number}} Place
 * @typedef {Record<string, string | number | boolean | string[] | null | undefined>} Query
 *
 * A view fills `root`, and stops all that it began when `signal` aborts.
 * @typedef {(root: HTMLElement, address: URLSearchParams, signal: AbortSignal) => Promise<void>} View
 */

export {};
