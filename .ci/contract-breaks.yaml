# The breaking changes between the contract and its previous revision, and why each is accepted.
- rule: method-removed
  location: fs.mount
  reason: &retired Revision 2.0 removed file views. They are retired, so the bindings keep them.
- {rule: method-removed, location: fs.unmount, reason: *retired}
- {rule: member-removed, location: Capabilities.fs, reason: *retired}
- {rule: type-removed, location: FsCapability, reason: *retired}
- {rule: type-removed, location: FsEntry, reason: *retired}
- {rule: type-removed, location: FsMount, reason: *retired}
- {rule: type-removed, location: FsMountResult, reason: *retired}
- {rule: type-removed, location: FsUnmountResult, reason: *retired}
