openrpc: 1.2.6
info:
  title: BMA Executor Protocol
  version: 2.6.0-draft
  description: The methods that a harness and an executor call on each other, as JSON-RPC 2.0 over
    a WebSocket. README.md explains the x-bma keys.
methods:
  - name: agent.custom_tool_result
    summary: Brings the application's result for a custom tool call.
    description: Only the first result counts, and only while the agent still waits. The executor
      decides when to give up.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: agent
    x-bma-idempotent-by: tool_use_id
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: tool_use_id
        description: Event id of the call.
        required: true
        schema:
          type: string
      - name: content
        required: true
        schema:
          type: array
          items:
            $ref: schemas/tool.json#/$defs/ContentBlock
      - name: is_error
        description: The call failed, and `content` says how.
        schema:
          type: boolean
    result:
      name: CustomToolResultResult
      schema:
        $ref: schemas/agent.json#/$defs/CustomToolResultResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/InternalError'

  - name: desktop.attach
    summary: Joins a session to the desktop that the machine runs.
    description: A later attach replaces an earlier one. A desktop still starting after 5 s gives
      a retryable -32011 with reason `desktop_starting`.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: display.desktop
    x-bma-idempotent-by: session_id
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: capture_id
        description: Relays only the media of this running capture. Rules out `width`, `height` and
          `wallpaper`.
        schema:
          type: string
      - name: machine_id
        required: true
        schema:
          type: string
      - name: relay_url
        required: true
        schema:
          type: string
      - name: ticket
        description: Bearer credential for `relay_url`.
        required: true
        schema:
          type: string
      - name: width
        description: With `height`, resizes the desktop.
        schema:
          type: integer
      - name: height
        schema:
          type: integer
      - name: wallpaper
        description: The default wallpaper, which the executor may then ask for.
        schema:
          $ref: schemas/desktop.json#/$defs/DesktopWallpaper
    result:
      name: DesktopAttachResult
      schema:
        $ref: schemas/desktop.json#/$defs/DesktopAttachResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/ResourceUnavailable'
      - $ref: '#/components/errors/InternalError'

  - name: desktop.wallpaper
    summary: Uploads a piece of the wallpaper.
    description: Pieces come in order. After the last, the image is applied if its digest is right.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: display.desktop
    params:
      - name: sha256
        description: Digest of the whole image.
        required: true
        schema:
          type: string
      - name: ext
        description: File extension of the image.
        required: true
        schema:
          type: string
      - name: offset
        description: Where this piece begins, in bytes.
        required: true
        schema:
          type: integer
      - name: data
        description: The piece, in base64.
        required: true
        schema:
          type: string
      - name: done
        description: Marks the last piece.
        required: true
        schema:
          type: boolean
    result:
      name: DesktopWallpaperResult
      schema:
        $ref: schemas/desktop.json#/$defs/DesktopWallpaperResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/ResourceUnavailable'
      - $ref: '#/components/errors/InternalError'

  - name: executor.capabilities.update
    summary: Replaces the declared capabilities.
    description: Carries the whole set. The protocol version stays as registered.
    x-bma-direction: executor-to-harness
    x-bma-kind: notification
    x-bma-channel: control
    x-bma-since: bma.executor.v1
    params:
      - name: capabilities
        required: true
        schema:
          $ref: schemas/executor.json#/$defs/Capabilities

  - name: executor.close
    summary: Says goodbye for good.
    description: Either end may send it, then closes the socket with 1000 or 1001. No reconnect follows.
    x-bma-direction: bidirectional
    x-bma-kind: notification
    x-bma-channel: control
    x-bma-since: bma.executor.v1
    params:
      - name: reason
        required: true
        schema:
          type: string

  - name: executor.drain
    summary: Tells the executor to wind down.
    description: Work under way is finished, and no new session is taken.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1
    params:
      - name: reason
        required: true
        schema:
          type: string
      - name: deadline_ms
        description: Time allowed for the work under way.
        schema:
          type: integer
          minimum: 1
    result:
      name: ExecutorDrainResult
      schema:
        $ref: schemas/executor.json#/$defs/ExecutorDrainResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/InternalError'

  - name: executor.heartbeat
    summary: Keeps the lease alive.
    description: Due once per `heartbeat_interval_ms`. The answer can ask for a drain.
    x-bma-direction: executor-to-harness
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1
    params:
      - name: connection_id
        description: As given by the registration.
        required: true
        schema:
          type: string
      - name: active_sessions
        description: Every session held, idle ones too.
        required: true
        schema:
          type: array
          items:
            type: string
      - name: load
        schema:
          $ref: schemas/common.json#/$defs/ExecutorLoad
    result:
      name: ExecutorHeartbeatResult
      schema:
        $ref: schemas/executor.json#/$defs/ExecutorHeartbeatResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/Unauthorized'
      - $ref: '#/components/errors/LeaseExpired'
      - $ref: '#/components/errors/InternalError'

  - name: executor.register
    summary: Introduces the executor on a new connection.
    description: Nothing else may be sent until this is answered. If `protocol` differs from the upgrade's
      subprotocol, the answer is -32010 and the socket closes with 4003. A machine has to offer `process`
      or `agent`, or it gets -32012.
    x-bma-direction: executor-to-harness
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1
    params:
      - name: protocol
        required: true
        schema:
          $ref: schemas/common.json#/$defs/ProtocolVersion
      - name: environment_id
        description: The environment served, or an empty string for a machine.
        required: true
        schema:
          type: string
      - name: executor
        required: true
        schema:
          $ref: schemas/executor.json#/$defs/ExecutorInfo
      - name: capabilities
        required: true
        schema:
          $ref: schemas/executor.json#/$defs/Capabilities
      - name: resume
        description: What an earlier connection left open.
        schema:
          $ref: schemas/executor.json#/$defs/ExecutorResume
    result:
      name: ExecutorRegisterResult
      schema:
        $ref: schemas/executor.json#/$defs/ExecutorRegisterResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/InvalidRequest'
      - $ref: '#/components/errors/Unauthorized'
      - $ref: '#/components/errors/Forbidden'
      - $ref: '#/components/errors/NotFound'
      - $ref: '#/components/errors/PayloadTooLarge'
      - $ref: '#/components/errors/UnsupportedProtocol'
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/InternalError'

  - name: executor.token.refresh
    summary: Swaps in a newer token without reconnecting.
    description: On success the connection lives until the new token expires. After a refusal the
      old expiry stands, at which the harness closes with 4001.
    x-bma-direction: executor-to-harness
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    params:
      - name: token
        description: A token just issued for the same executor.
        required: true
        schema:
          type: string
    result:
      name: ExecutorTokenRefreshResult
      schema:
        $ref: schemas/executor.json#/$defs/ExecutorTokenRefreshResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/Unauthorized'
      - $ref: '#/components/errors/Forbidden'
      - $ref: '#/components/errors/InternalError'

  - name: interaction.cancel
    summary: Takes back an interaction that needs no reply any more.
    x-bma-direction: executor-to-harness
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: agent
    x-bma-idempotent-by: interaction_id
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: interaction_id
        required: true
        schema:
          type: string
      - name: reason
        required: true
        schema:
          $ref: schemas/agent.json#/$defs/InteractionCancelReason
    result:
      name: Ack
      schema:
        $ref: schemas/common.json#/$defs/Ack
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/InternalError'

  - name: interaction.request
    summary: Asks the user for permission or for an answer.
    description: The reply arrives later as `interaction.response`. A repeated id means the same interaction.
    x-bma-direction: executor-to-harness
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: agent
    x-bma-idempotent-by: interaction_id
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: turn_id
        required: true
        schema:
          type: string
      - name: interaction_id
        description: Unique in the session. The platform adopts an id made of `appr_` and 24 lower-case
          hex digits.
        required: true
        schema:
          type: string
      - name: kind
        required: true
        schema:
          $ref: schemas/agent.json#/$defs/InteractionKind
      - name: tool_use_id
        description: 'For a permission: the stored tool use, evaluated as `ask`.'
        schema:
          type: string
      - name: tool_name
        schema:
          type: string
      - name: tool_input
        schema:
          type: object
      - name: scopes
        description: How long the user may choose to allow it; only once by default.
        schema:
          type: array
          items:
            $ref: schemas/agent.json#/$defs/InteractionScope
      - name: question
        description: Needed when the kind is `question`.
        schema:
          $ref: schemas/agent.json#/$defs/InteractionQuestion
      - name: expires_at
        description: When the executor gives up, in RFC 3339. That counts as a denial.
        schema:
          type: string
    result:
      name: InteractionRequestResult
      schema:
        $ref: schemas/agent.json#/$defs/InteractionRequestResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/Conflict'
      - $ref: '#/components/errors/InternalError'

  - name: interaction.response
    summary: Brings the user's reply to an interaction.
    description: Only the first reply counts.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: agent
    x-bma-idempotent-by: interaction_id
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: interaction_id
        required: true
        schema:
          type: string
      - name: outcome
        required: true
        schema:
          $ref: schemas/agent.json#/$defs/InteractionOutcome
      - name: scope
        description: How long an `allow` holds.
        schema:
          $ref: schemas/agent.json#/$defs/InteractionScope
      - name: deny_message
        description: What the user said in refusing.
        schema:
          type: string
      - name: answers
        description: The chosen option ids, or typed text.
        schema:
          type: array
          items:
            type: string
      - name: responder
        schema:
          $ref: schemas/agent.json#/$defs/InteractionResponder
    result:
      name: InteractionResponseResult
      schema:
        $ref: schemas/agent.json#/$defs/InteractionResponseResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/InternalError'

  - name: model_token.refresh
    summary: Gets a new model token for a turn.
    description: Works only while the turn is active; afterwards the error is -32007 with reason `turn_inactive`.
      Earlier tokens last until their own expiry.
    x-bma-direction: executor-to-harness
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: agent
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: turn_id
        required: true
        schema:
          type: string
    result:
      name: ModelTokenRefreshResult
      schema:
        $ref: schemas/agent.json#/$defs/ModelTokenRefreshResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/Forbidden'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/InternalError'

  - name: process.interrupt
    summary: Sends SIGINT to a process.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: process.enabled
    x-bma-params-type: ProcessSignalParams
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: process_id
        required: true
        schema:
          type: string
      - name: grace_ms
        description: Time between SIGTERM and SIGKILL. An interrupt ignores it.
        schema:
          type:
            - integer
            - 'null'
          minimum: 0
          maximum: 30000
    result:
      name: ProcessState
      schema:
        $ref: schemas/process.json#/$defs/ProcessState
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/NotFound'
      - $ref: '#/components/errors/InternalError'

  - name: process.list
    summary: Lists a session's processes.
    description: The list begins empty on each connection.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: process.enabled
    params:
      - name: session_id
        required: true
        schema:
          type: string
    result:
      name: ProcessListResult
      schema:
        $ref: schemas/process.json#/$defs/ProcessListResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/InternalError'

  - name: process.read
    summary: Fetches a stretch of a process's output.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: process.enabled
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: process_id
        required: true
        schema:
          type: string
      - name: stream
        required: true
        schema:
          $ref: schemas/process.json#/$defs/ProcessStream
      - name: cursor
        description: Byte offset to read from.
        required: true
        schema:
          type: integer
          minimum: 0
      - name: max_bytes
        schema:
          type: integer
          minimum: 1
          maximum: 32768
      - name: wait_ms
        description: How long to wait if there is nothing new.
        schema:
          type: integer
          minimum: 0
          maximum: 300000
    result:
      name: ProcessReadResult
      schema:
        $ref: schemas/process.json#/$defs/ProcessReadResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/NotFound'
      - $ref: '#/components/errors/ExecutorBusy'
      - $ref: '#/components/errors/InternalError'

  - name: process.start
    summary: Launches a process.
    description: A repeat returns the present state of the same process. If it cannot be launched,
      the error's reason is `spawn_failed`.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: process.enabled
    x-bma-idempotent-by: session_id+process_id
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: process_id
        required: true
        schema:
          type: string
      - name: argv
        description: 'The program and its arguments: 4 KiB each and 16 KiB together at most. Empty
          for a file transfer or a package install.'
        required: true
        schema:
          type: array
          items:
            type: string
          maxItems: 256
      - name: cwd
        schema:
          type: string
      - name: env
        schema:
          type: object
          additionalProperties:
            type: string
      - name: stdin
        schema:
          $ref: schemas/process.json#/$defs/StdinMode
      - name: stderr
        description: Leave out to read the two output streams apart.
        schema:
          $ref: schemas/process.json#/$defs/StderrMode
      - name: wait_ms
        description: How long the answer may wait for the process to exit.
        schema:
          type: integer
          minimum: 0
          maximum: 300000
      - name: timeout_ms
        description: After this long the process is killed and counts as failed.
        schema:
          type: integer
          minimum: 0
          maximum: 86400000
      - name: metadata
        description: 'Names the origin: `agent_session_id` and `tool_call_id` for an agent''s tool,
          or `initiator` for the platform itself.'
        schema:
          type: object
          additionalProperties:
            type: string
      - name: io_mode
        description: Needs `process.pty`.
        schema:
          $ref: schemas/process.json#/$defs/IOMode
      - name: file_transfer
        description: Needs `process.file_transfer`, and goes with no other mode.
        schema:
          $ref: schemas/process.json#/$defs/ProcessFileTransfer
      - name: package_install
        description: Needs `process.package_install`, and goes with no other mode.
        schema:
          $ref: schemas/process.json#/$defs/ProcessPackageInstall
      - name: git_credentials
        description: Gives the process short-lived GitHub credentials through a Git helper. Needs
          `process.git_credentials`.
        schema:
          type: boolean
    result:
      name: ProcessState
      schema:
        $ref: schemas/process.json#/$defs/ProcessState
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/ResourceUnavailable'
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/Conflict'
      - $ref: '#/components/errors/InternalError'

  - name: process.status
    summary: Hints that a process changed state.
    description: The harness checks by reading or listing.
    x-bma-direction: executor-to-harness
    x-bma-kind: notification
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: process.enabled
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: process_id
        required: true
        schema:
          type: string
      - name: state
        required: true
        schema:
          $ref: schemas/process.json#/$defs/ProcessStateName
      - name: exit_code
        schema:
          type:
            - integer
            - 'null'
      - name: exit_signal
        schema:
          type:
            - string
            - 'null'
      - name: ended_at
        schema:
          type: string
      - name: reason
        schema:
          type: string
      - name: observed_at
        description: When the executor saw the change.
        required: true
        schema:
          type: string

  - name: process.terminate
    summary: Sends SIGTERM to a process, and SIGKILL if it lingers.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: process.enabled
    x-bma-params-type: ProcessSignalParams
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: process_id
        required: true
        schema:
          type: string
      - name: grace_ms
        description: Time between SIGTERM and SIGKILL. An interrupt ignores it.
        schema:
          type:
            - integer
            - 'null'
          minimum: 0
          maximum: 30000
    result:
      name: ProcessState
      schema:
        $ref: schemas/process.json#/$defs/ProcessState
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/NotFound'
      - $ref: '#/components/errors/InternalError'

  - name: process.write
    summary: Feeds or closes a process's standard input.
    description: Give either `data` or `close_stdin`.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: process.enabled
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: process_id
        required: true
        schema:
          type: string
      - name: data
        description: Base64 for up to 32 KiB.
        schema:
          type: string
      - name: close_stdin
        description: Not possible on a pseudo-terminal.
        schema:
          type: boolean
    result:
      name: ProcessWriteResult
      schema:
        $ref: schemas/process.json#/$defs/ProcessWriteResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/NotFound'
      - $ref: '#/components/errors/Conflict'
      - $ref: '#/components/errors/PayloadTooLarge'
      - $ref: '#/components/errors/InternalError'

  - name: screen.control
    summary: Gives a person the keyboard and mouse of a live screen, or takes them back.
    description: While a lease holds, only input signed by its holder gets through, and the agent's
      does not. `release` and `handback` let go of every held key first, and `handback` also lets
      the agent go on. The answer comes once the change is in force.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: display.screen_control
    x-bma-idempotent-by: lease_id
    params:
      - name: session_id
        description: The capture, as in `screen.live`.
        required: true
        schema:
          type: string
      - name: action
        required: true
        schema:
          type: string
          enum: [grant, renew, release, handback]
      - name: machine_id
        required: true
        schema:
          type: string
      - name: epoch
        description: Never falls while the executor runs.
        required: true
        schema:
          type: integer
      - name: lease_id
        required: true
        schema:
          type: string
      - name: identity
        description: Who the holder is in the media room. For `grant` and `renew`.
        schema:
          type: string
      - name: input_key
        description: The holder's public Ed25519 key, in unpadded base64url. For `grant` and
          `renew`.
        schema:
          type: string
      - name: expires_at_ms
        description: When the lease ends, in Unix milliseconds.
        schema:
          type: integer
    result:
      name: result
      schema:
        $ref: schemas/executor.json#/$defs/ScreenControlResult
    errors:
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/InvalidParams'

  - name: screen.live
    summary: Starts, prolongs or ends the machine's screen share in a media room.
    description: The share ends by itself unless it is renewed in time. Starting the same generation
      again is harmless, and a higher one takes its place.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: display.screen_live
    x-bma-idempotent-by: session_id
    params:
      - name: type
        required: true
        schema:
          type: string
          enum: [screen_live_start, screen_live_renew, screen_live_stop]
      - name: request_id
        required: true
        schema:
          type: string
      - name: session_id
        description: Names this one capture, and no desktop session.
        required: true
        schema:
          type: string
      - name: desktop_session_id
        schema:
          type: string
      - name: machine_id
        description: Another machine's id gets -32602.
        required: true
        schema:
          type: string
      - name: generation
        required: true
        schema:
          type: integer
          minimum: 1
      - name: room
        required: true
        schema:
          type: string
      - name: url
        description: The media server's signalling address. For a start.
        schema:
          type: string
      - name: token
        description: Admits the machine to the room, for a start. Keep it out of logs.
        schema:
          type: string
      - name: publisher_identity
        schema:
          type: string
      - name: expires_at_ms
        description: When the share ends unless renewed, in Unix milliseconds.
        required: true
        schema:
          type: integer
      - name: width
        description: The size wished for at a start, with `height`. A real screen keeps its own.
        schema:
          type: integer
      - name: height
        schema:
          type: integer
    result:
      name: result
      schema:
        $ref: schemas/executor.json#/$defs/ScreenLiveResult
    errors:
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/ResourceUnavailable'

  - name: screen.start
    summary: Begins streaming the machine's screen over WebRTC.
    description: 'One screen session runs at a time: repeating the same one is harmless, and a different
      one is refused. It grants no keyboard or mouse control. `screen.live` succeeds it.'
    deprecated: true
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: display.native_webrtc
    x-bma-idempotent-by: session_id
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: relay_url
        required: true
        schema:
          type: string
      - name: relay_ticket
        description: Credential for the relay. Keep it out of logs.
        required: true
        schema:
          type: string
    result:
      name: result
      schema:
        $ref: schemas/executor.json#/$defs/ScreenStartResult

  - name: screen.stop
    summary: Ends a screen stream.
    description: Answers once input is cut off and cleanup is done. A repeat is safe and leaves any
      newer stream running.
    deprecated: true
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: display.native_webrtc
    x-bma-idempotent-by: session_id
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: retain_projection
        description: Only pause the capture, so that it can be reopened for a while.
        schema:
          type: boolean
      - name: force_projection_stop
        description: End the capture for certain, even if its viewer has left already.
        schema:
          type: boolean
    result:
      name: result
      schema:
        $ref: schemas/executor.json#/$defs/ScreenStopResult

  - name: session.assign
    summary: Places a session on an executor that runs tools.
    description: Safe to repeat. A full executor answers -32009.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: work_id
        description: The piece of work that the assignment belongs to.
        required: true
        schema:
          type: string
      - name: agent_id
        schema:
          type: string
      - name: environment_id
        required: true
        schema:
          type: string
      - name: deadline_ms
        description: Time allowed for the session.
        schema:
          type: integer
          minimum: 1
      - name: lease
        required: true
        schema:
          $ref: schemas/common.json#/$defs/Lease
      - name: resources
        description: Memory stores to mount.
        schema:
          type: array
          items:
            $ref: schemas/session.json#/$defs/SessionMemoryResource
      - name: mcp_servers
        schema:
          type: array
          items:
            $ref: schemas/mcp.json#/$defs/McpServerConfig
      - name: metadata
        description: '`source` set to `harness` marks a lasting session; any other ends after one
          tool call. `egress` holds an `EgressHandoff` as JSON text, and each assignment replaces
          or removes the last one. Treat the values as secret.'
        schema:
          type: object
          additionalProperties:
            type: string
    result:
      name: SessionAssignResult
      schema:
        $ref: schemas/session.json#/$defs/SessionAssignResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/Forbidden'
      - $ref: '#/components/errors/NotFound'
      - $ref: '#/components/errors/LeaseExpired'
      - $ref: '#/components/errors/ExecutorBusy'
      - $ref: '#/components/errors/InternalError'

  - name: session.close
    summary: Ends an agent's conversation.
    description: A running turn is canceled and its events are delivered; `session.ended` comes last.
      The same id can later open a fresh conversation.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: agent
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: reason
        required: true
        schema:
          type: string
    result:
      name: SessionCloseResult
      schema:
        $ref: schemas/agent.json#/$defs/SessionCloseResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/InternalError'

  - name: session.compact
    summary: Shrinks an idle session's context to a summary.
    description: No turn or tool runs, and the transcript is kept. The new context takes effect whole
      or not at all. After an unknown outcome, repeat with the same ids.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: agent.context_maintenance
    x-bma-idempotent-by: operation_id
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: operation_id
        required: true
        schema:
          type: string
          minLength: 1
          maxLength: 128
          pattern: ^[a-zA-Z0-9_-]+$
      - name: expected_context_version
        description: The version to be replaced.
        required: true
        schema:
          type: integer
          minimum: 0
          maximum: 9007199254740990
      - name: expected_last_input_id
        description: The latest input that this context covers.
        required: true
        schema:
          type: string
      - name: model
        description: Writes the summary.
        required: true
        schema:
          type: string
      - name: deadline_ms
        required: true
        schema:
          type: integer
          minimum: 1
          maximum: 300000
      - name: metadata
        description: Credentials for this operation alone.
        required: true
        schema:
          type: object
          additionalProperties:
            type: string
    result:
      name: SessionCompactResult
      schema:
        $ref: schemas/agent.json#/$defs/SessionCompactResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/Forbidden'
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/Conflict'
      - $ref: '#/components/errors/InternalError'

  - name: session.compact_cancel
    summary: Stops a compaction from taking effect.
    description: If it is too late, the answer holds the receipt. Repeat until the answer is `settled`.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: agent.context_maintenance
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: operation_id
        required: true
        schema:
          type: string
      - name: expected_context_version
        description: As in the compaction.
        required: true
        schema:
          type: integer
          minimum: 0
          maximum: 9007199254740990
      - name: expected_last_input_id
        description: As in the compaction.
        required: true
        schema:
          type: string
      - name: model
        required: true
        schema:
          type: string
    result:
      name: SessionCompactCancelResult
      schema:
        $ref: schemas/agent.json#/$defs/SessionCompactCancelResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/InternalError'

  - name: session.ended
    summary: Says that nothing of a session is left running.
    description: Repeated until the harness accepts it.
    x-bma-direction: executor-to-harness
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: reason
        required: true
        schema:
          type: string
    result:
      name: Ack
      schema:
        $ref: schemas/common.json#/$defs/Ack
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/ExecutorBusy'
      - $ref: '#/components/errors/InternalError'

  - name: session.event
    summary: Hands over one event for storage.
    description: 'The answer is the acknowledgement, and comes after the event is stored. An agent
      numbers its events per session: a number already seen is acknowledged and dropped, and one too
      far ahead gets -32013 with `expected_sequence`. Unacknowledged events are sent again in order.
      An error that is not retryable ends the event''s turn.'
    x-bma-direction: executor-to-harness
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1
    x-bma-idempotent-by: jsonrpc_id
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: turn_id
        description: 'Set by agents: the turn that this belongs to.'
        schema:
          type: string
      - name: event_id
        description: 'Set by agents: unique in the session, and the same on each resend.'
        schema:
          type: string
      - name: sequence
        description: 'Set by agents: counts the session''s events from 1, across turns.'
        schema:
          type: integer
          minimum: 1
      - name: idempotency_key
        description: Lets the harness spot an event that it already has, even after the numbering
          began anew.
        schema:
          type: string
          minLength: 1
          maxLength: 200
      - name: event
        description: For an agent, this is an `AgentEvent`.
        required: true
        schema:
          $ref: schemas/session.json#/$defs/SessionEvent
    result:
      name: SessionEventResult
      schema:
        $ref: schemas/session.json#/$defs/SessionEventResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/LeaseExpired'
      - $ref: '#/components/errors/PayloadTooLarge'
      - $ref: '#/components/errors/Conflict'
      - $ref: '#/components/errors/InternalError'

  - name: session.event_delta
    summary: Previews text of an event that is still being written.
    description: Sent once, without acknowledgement, and may be lost.
    x-bma-direction: executor-to-harness
    x-bma-kind: notification
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: agent
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: turn_id
        required: true
        schema:
          type: string
      - name: event_id
        description: The id that the finished event will have.
        required: true
        schema:
          type: string
      - name: event_type
        required: true
        schema:
          $ref: schemas/agent.json#/$defs/EventDeltaType
      - name: index
        description: Which content block grows.
        required: true
        schema:
          type: integer
          minimum: 0
      - name: text
        description: What to append to it.
        required: true
        schema:
          type: string

  - name: session.history
    summary: Pages through the conversation that preceded a turn.
    description: For an executor that has to rebuild a session's context. Only the executor that runs
      the session's turns may ask.
    x-bma-direction: executor-to-harness
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: agent
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: turn_id
        description: The running turn. Its own input is left out.
        required: true
        schema:
          type: string
      - name: after
        description: Start beyond this `bma_sequence`; 0 by default.
        schema:
          type: integer
          minimum: 0
      - name: limit
        description: Events per page; 500 by default. A page also stops near 512 KiB.
        schema:
          type: integer
          minimum: 1
          maximum: 500
    result:
      name: SessionHistoryResult
      schema:
        $ref: schemas/agent.json#/$defs/SessionHistoryResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/Forbidden'
      - $ref: '#/components/errors/NotFound'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/Conflict'
      - $ref: '#/components/errors/InternalError'

  - name: session.ready
    summary: Confirms that an assigned session can take work.
    description: The harness dispatches nothing to the session before this.
    x-bma-direction: executor-to-harness
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: work_id
        required: true
        schema:
          type: string
      - name: lease_token
        description: The token of the assignment's lease.
        required: true
        schema:
          type: string
    result:
      name: Ack
      schema:
        $ref: schemas/common.json#/$defs/Ack
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/LeaseExpired'
      - $ref: '#/components/errors/InternalError'

  - name: session.status
    summary: Reports where a session stands.
    x-bma-direction: executor-to-harness
    x-bma-kind: notification
    x-bma-channel: control
    x-bma-since: bma.executor.v1
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: status
        required: true
        schema:
          $ref: schemas/session.json#/$defs/SessionStatus
      - name: detail
        description: Free text, such as `tool_running`.
        schema:
          type: string

  - name: session.stop
    summary: Ends an assigned session.
    description: Its processes and MCP servers are terminated, then killed, and `session.ended` follows.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: reason
        required: true
        schema:
          type: string
      - name: deadline_ms
        description: Time allowed for stopping.
        schema:
          type: integer
          minimum: 1
    result:
      name: SessionStopResult
      schema:
        $ref: schemas/session.json#/$defs/SessionStopResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/Timeout'
      - $ref: '#/components/errors/InternalError'

  - name: session_files.flush
    summary: Uploads every changed session output now.
    description: Sent before a machine is paused, and answered when the uploads are over.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: session_files
    params: []
    result:
      name: SessionFilesFlushResult
      schema:
        $ref: schemas/file.json#/$defs/SessionFilesFlushResult
    errors:
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/InternalError'

  - name: session_files.sync
    summary: Refreshes the machine's read-only copy of a session's memory stores.
    description: Comes before each turn of a session that has such stores. The session's `memory`
      folder is made to match them, and its uploads are left alone. A failure fails the turn.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: session_files.memory
    x-bma-idempotent-by: agent_session_id
    params:
      - name: agent_session_id
        description: The session's public id, which names its folder.
        required: true
        schema:
          type: string
      - name: download_token
        description: Names the downloads of the listing and of each file.
        required: true
        schema:
          type: string
    result:
      name: SessionFilesSyncResult
      schema:
        $ref: schemas/file.json#/$defs/SessionFilesSyncResult
    errors:
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/InvalidParams'

  - name: skill.install
    summary: Has the machine download, verify and install a skill revision.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: skills.install
    x-bma-idempotent-by: skill_id+revision_id+digest
    params:
      - name: machine_id
        required: true
        schema:
          type: string
      - name: skill_id
        required: true
        schema:
          type: string
      - name: revision_id
        required: true
        schema:
          type: string
      - name: digest
        description: What the downloaded archive must hash to.
        required: true
        schema:
          type: string
      - name: download_token
        required: true
        schema:
          type: string
      - name: download_expires_at
        description: When the token expires, in Unix seconds.
        required: true
        schema:
          type: integer
    result:
      name: SkillInstallResult
      schema:
        $ref: schemas/skill.json#/$defs/SkillInstallResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/InternalError'

  - name: terminal.attach
    summary: Connects a viewer to a terminal.
    description: The executor dials `host` with subprotocol `bma.terminal.v1` and answers when attached.
      The terminal outlives that socket.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: terminal.enabled
    params:
      - name: terminal_id
        required: true
        schema:
          type: string
      - name: epoch
        description: Which incarnation of the terminal is meant.
        required: true
        schema:
          type: integer
      - name: stream_id
        required: true
        schema:
          type: string
      - name: can_write
        description: Asks to be the one writer.
        required: true
        schema:
          type: boolean
      - name: from_seq
        description: Where output should resume.
        required: true
        schema:
          type: integer
      - name: ack_seq
        description: How far the viewer has confirmed output.
        required: true
        schema:
          type: integer
      - name: host
        required: true
        schema:
          $ref: schemas/terminal.json#/$defs/TerminalHost
    result:
      name: TerminalAttachResult
      schema:
        $ref: schemas/terminal.json#/$defs/TerminalAttachResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/NotFound'
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/Conflict'
      - $ref: '#/components/errors/InternalError'

  - name: terminal.close
    summary: Closes a pseudo-terminal.
    description: Safe to repeat.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: terminal.enabled
    x-bma-idempotent-by: terminal_id
    params:
      - name: terminal_id
        required: true
        schema:
          type: string
      - name: reason
        schema:
          type: string
    result:
      name: TerminalCloseResult
      schema:
        $ref: schemas/terminal.json#/$defs/TerminalCloseResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/InternalError'

  - name: terminal.open
    summary: Opens a pseudo-terminal, or returns the live one of that id.
    description: The size applies to a new terminal only. Any other difference from the live one gets
      -32013.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: terminal.enabled
    x-bma-idempotent-by: terminal_id
    params:
      - name: terminal_id
        required: true
        schema:
          type: string
      - name: kind
        description: 'Who it is for: `human` or `agent`.'
        required: true
        schema:
          type: string
      - name: shell
        schema:
          type: string
      - name: argv
        schema:
          type: array
          items:
            type: string
      - name: cwd
        schema:
          type: string
      - name: env
        schema:
          type: object
          additionalProperties:
            type: string
      - name: rows
        schema:
          type: integer
      - name: cols
        schema:
          type: integer
    result:
      name: TerminalOpenResult
      schema:
        $ref: schemas/terminal.json#/$defs/TerminalOpenResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/ResourceUnavailable'
      - $ref: '#/components/errors/Conflict'
      - $ref: '#/components/errors/InternalError'

  - name: tool.call
    summary: Starts a tool on the executor.
    description: The answer only confirms receipt; `tool.result` brings the outcome. A known `tool_call_id`
      runs nothing again, and a tool that is not served gets -32012.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1
    x-bma-params-discriminator:
      propertyName: tool
      param: input
      mapping:
        bash: schemas/tool.json#/$defs/BashInput
        read: schemas/tool.json#/$defs/ReadInput
        write: schemas/tool.json#/$defs/WriteInput
        edit: schemas/tool.json#/$defs/EditInput
        glob: schemas/tool.json#/$defs/GlobInput
        grep: schemas/tool.json#/$defs/GrepInput
        list_files: schemas/tool.json#/$defs/ListFilesInput
        computer_observe: schemas/tool.json#/$defs/ComputerObserveInput
        computer_action: schemas/tool.json#/$defs/ComputerActionInput
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: tool_call_id
        required: true
        schema:
          type: string
      - name: tool
        required: true
        schema:
          $ref: schemas/tool.json#/$defs/ToolName
      - name: input
        description: The arguments, whose exact type depends on `tool`.
        required: true
        schema:
          $ref: schemas/tool.json#/$defs/ToolInput
      - name: deadline_ms
        description: Time allowed for the call.
        schema:
          type: integer
          minimum: 1
      - name: permission
        schema:
          $ref: schemas/tool.json#/$defs/ToolPermission
    result:
      name: Ack
      schema:
        $ref: schemas/common.json#/$defs/Ack
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/Forbidden'
      - $ref: '#/components/errors/LeaseExpired'
      - $ref: '#/components/errors/ExecutorBusy'
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/InternalError'

  - name: tool.cancel
    summary: Kills a tool call under way.
    description: Its result is still delivered, marked as canceled.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: tool_call_id
        required: true
        schema:
          type: string
      - name: reason
        schema:
          type: string
    result:
      name: ToolCancelResult
      schema:
        $ref: schemas/tool.json#/$defs/ToolCancelResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/InternalError'

  - name: tool.progress
    summary: Gives a progress note for a tool call.
    x-bma-direction: executor-to-harness
    x-bma-kind: notification
    x-bma-channel: control
    x-bma-since: bma.executor.v1
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: tool_call_id
        required: true
        schema:
          type: string
      - name: message
        required: true
        schema:
          type: string

  - name: tool.result
    summary: Delivers the outcome of a tool call.
    description: Repeated until the harness accepts it. Bulky output goes up as an artifact first.
    x-bma-direction: executor-to-harness
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1
    x-bma-idempotent-by: tool_call_id
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: tool_call_id
        required: true
        schema:
          type: string
      - name: outcome
        required: true
        schema:
          $ref: schemas/tool.json#/$defs/ToolOutcome
      - name: is_error
        required: true
        schema:
          type: boolean
      - name: content
        required: true
        schema:
          type: array
          items:
            $ref: schemas/tool.json#/$defs/ContentBlock
      - name: duration_ms
        schema:
          type: integer
          minimum: 0
      - name: artifacts
        description: The uploads that `content` refers to.
        schema:
          type: array
          items:
            $ref: schemas/tool.json#/$defs/ArtifactRef
    result:
      name: Ack
      schema:
        $ref: schemas/common.json#/$defs/Ack
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/LeaseExpired'
      - $ref: '#/components/errors/PayloadTooLarge'
      - $ref: '#/components/errors/ExecutorBusy'
      - $ref: '#/components/errors/InternalError'

  - name: tools_token.refresh
    summary: Gets a new token for a turn's tools endpoint.
    description: Follows the rules of `model_token.refresh`, and is tied to the turn's present epoch.
      It also renews `platform_tools_mcp_token`, under the same member names.
    x-bma-direction: executor-to-harness
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: agent
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: turn_id
        required: true
        schema:
          type: string
    result:
      name: ToolsTokenRefreshResult
      schema:
        $ref: schemas/agent.json#/$defs/ToolsTokenRefreshResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/Forbidden'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/InternalError'

  - name: turn.cancel
    summary: Interrupts a turn.
    description: Open interactions are withdrawn and the turn ends as canceled. The session can take
      another turn.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: agent
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: turn_id
        required: true
        schema:
          type: string
      - name: reason
        schema:
          type: string
    result:
      name: TurnCancelResult
      schema:
        $ref: schemas/agent.json#/$defs/TurnCancelResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/InternalError'

  - name: turn.input
    summary: Passes a further message to a turn under way.
    description: A known `input_id` is not delivered twice. If that turn is not running the answer
      is -32013, and the message belongs in a new turn.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: agent
    x-bma-idempotent-by: input_id
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: turn_id
        required: true
        schema:
          type: string
      - name: input_id
        required: true
        schema:
          type: string
      - name: input
        required: true
        schema:
          type: array
          minItems: 1
          items:
            $ref: schemas/agent.json#/$defs/AgentInputBlock
    result:
      name: Ack
      schema:
        $ref: schemas/common.json#/$defs/Ack
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/SessionNotActive'
      - $ref: '#/components/errors/Conflict'
      - $ref: '#/components/errors/InternalError'

  - name: turn.start
    summary: Gives the agent a new turn.
    description: The first turn opens the session. The answer comes at once, and the work follows
      as events. A known `turn_id` gets its first answer again. A session that is busy gives -32013,
      and an executor with no free slot gives -32009.
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: agent
    x-bma-idempotent-by: turn_id
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: turn_id
        required: true
        schema:
          type: string
      - name: input_id
        description: Identifies the message that opens the turn.
        required: true
        schema:
          type: string
      - name: input
        description: That message. Above 48 KiB it is one `input_ref` block, for executors that can
          fetch it.
        required: true
        schema:
          type: array
          minItems: 1
          items:
            $ref: schemas/agent.json#/$defs/AgentInputBlock
      - name: executor_session_ref
        description: What the previous turn's result gave.
        schema:
          type: string
      - name: config
        schema:
          $ref: schemas/agent.json#/$defs/AgentTurnConfig
      - name: deadline_ms
        description: The turn fails if it takes longer.
        schema:
          type: integer
          minimum: 1
      - name: metadata
        description: Credentials and policy for this turn; treat the values as secret. Model access
          is in `model_base_url`, `model_token` and `model_token_expires_at`. With `tools_mcp_url`
          and `tools_mcp_token`, every tool has to run at that endpoint and never locally. `tool_policy`
          is JSON that maps tool names to `allow`, `ask` or `deny`, and `egress` is an `EgressHandoff`
          as JSON. `platform_tools_mcp_url` and `platform_tools_mcp_token` serve the platform's own
          tools alone, and `model_input_images` says whether the model takes images.
        schema:
          type: object
          additionalProperties:
            type: string
    result:
      name: TurnStartResult
      schema:
        $ref: schemas/agent.json#/$defs/TurnStartResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/Forbidden'
      - $ref: '#/components/errors/ExecutorBusy'
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/Conflict'
      - $ref: '#/components/errors/InternalError'

  - name: working_log.append
    summary: Adds to the notes that an executor keeps on the platform.
    description: All entries are stored or none, and those with a known key are skipped. A refusal
      of access means that the session has moved, and its turn must stop.
    x-bma-direction: executor-to-harness
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: agent
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: entries
        schema:
          type: array
          maxItems: 500
          items:
            $ref: schemas/agent.json#/$defs/WorkingLogEntry
      - name: acked_sequence
        description: Raises the mark of how far the executor's events were acknowledged.
        schema:
          type: integer
          minimum: 0
    result:
      name: WorkingLogAppendResult
      schema:
        $ref: schemas/agent.json#/$defs/WorkingLogAppendResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/Forbidden'
      - $ref: '#/components/errors/NotFound'
      - $ref: '#/components/errors/Conflict'
      - $ref: '#/components/errors/InternalError'

  - name: working_log.read
    summary: Pages through the notes that an executor keeps on the platform.
    description: Lets another instance take over a session. Only the executor that runs the session's
      turns may ask.
    x-bma-direction: executor-to-harness
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: agent
    params:
      - name: session_id
        required: true
        schema:
          type: string
      - name: after
        description: Start beyond this sequence; 0 by default.
        schema:
          type: integer
          minimum: 0
      - name: limit
        description: Entries per page; 500 by default.
        schema:
          type: integer
          minimum: 1
          maximum: 500
    result:
      name: WorkingLogReadResult
      schema:
        $ref: schemas/agent.json#/$defs/WorkingLogReadResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/Forbidden'
      - $ref: '#/components/errors/NotFound'
      - $ref: '#/components/errors/Conflict'
      - $ref: '#/components/errors/InternalError'

  - name: workspace.backup
    summary: Has the machine upload an archive of its workspace.
    description: 'See `WorkspaceArchive` for the format. Restoring has no method: a rebuilt machine
      does it over HTTP before it registers.'
    x-bma-direction: harness-to-executor
    x-bma-kind: request
    x-bma-channel: control
    x-bma-since: bma.executor.v1.1
    x-bma-capability: workspace.backup
    x-bma-idempotent-by: backup_id
    params:
      - name: backup_id
        required: true
        schema:
          type: string
      - name: paths
        description: Absolute roots to include.
        required: true
        schema:
          type: array
          items:
            type: string
      - name: exclude
        description: An absolute entry omits that subtree; a relative one omits everything of that
          name.
        schema:
          type: array
          items:
            type: string
      - name: skip_if_fingerprint
        description: Upload nothing if the tree still has this fingerprint.
        schema:
          type: string
    result:
      name: WorkspaceBackupResult
      schema:
        $ref: schemas/workspace.json#/$defs/WorkspaceBackupResult
    errors:
      - $ref: '#/components/errors/InvalidParams'
      - $ref: '#/components/errors/CapabilityUnavailable'
      - $ref: '#/components/errors/InternalError'

components:
  errors:
    ParseError:
      code: -32700
      message: parse_error
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
    InvalidRequest:
      code: -32600
      message: invalid_request
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
    MethodNotFound:
      code: -32601
      message: method_not_found
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
    InvalidParams:
      code: -32602
      message: invalid_params
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
    InternalError:
      code: -32603
      message: internal_error
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
    Unauthorized:
      code: -32000
      message: unauthorized
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
    Forbidden:
      code: -32001
      message: forbidden
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
    NotFound:
      code: -32002
      message: not_found
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
    LeaseExpired:
      code: -32003
      message: lease_expired
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
    Timeout:
      code: -32004
      message: timeout
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
    Canceled:
      code: -32005
      message: canceled
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
    PayloadTooLarge:
      code: -32006
      message: payload_too_large
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
    SessionNotActive:
      code: -32007
      message: session_not_active
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
    McpUnavailable:
      code: -32008
      message: mcp_unavailable
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
    ExecutorBusy:
      code: -32009
      message: executor_busy
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
    UnsupportedProtocol:
      code: -32010
      message: unsupported_protocol
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
    ResourceUnavailable:
      code: -32011
      message: resource_unavailable
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
    CapabilityUnavailable:
      code: -32012
      message: capability_unavailable
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
    Conflict:
      code: -32013
      message: conflict
      data:
        $ref: schemas/common.json#/$defs/JsonRpcErrorData
