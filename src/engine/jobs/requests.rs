//! The HTTP server's requests, while the workbench serves its mix.

use tracing::info;

use super::{Jobs, Slot, Workspace};
use crate::{
    engine::{
        protocol::Event,
        scheduler::{Job, JobStatus, Priority},
        shared::ServerCommand,
    },
    error::{Error, Result},
    graph::Pause,
    serve::{Options, Server},
};

/// Generates for as long as any request is running or waiting.
struct RequestsJob;

/// Starts or stops the server.
pub fn carry_out(command: ServerCommand, workspace: &mut Workspace) {
    workspace.server = match command {
        ServerCommand::Stop => None,
        ServerCommand::Start(options) => match start_server(&options, workspace) {
            Ok(server) => Some(server),
            Err(error) => return workspace.shared.alert(error),
        },
    };

    let url = workspace.server.as_ref().map(|server| server.url.clone());
    info!("the server's URL is now {url:?}");
    workspace.shared.publish(Event::Serving(url));
}

fn start_server(options: &Options, workspace: &Workspace) -> Result<Server> {
    let shared = workspace.shared.clone();
    // The device thread offers it the models once their weights are loaded.
    let catalog = None;
    Server::start(options.bind()?, catalog, move || shared.wake_device(), |line| info!("{line}"))
}

/// Starts the job if a request has arrived. That interrupts nothing: it gets its turn after the step that is under way.
pub fn follow(jobs: &mut Jobs, workspace: &mut Workspace) {
    let Some(server) = &mut workspace.server else {
        return;
    };
    server.take_arrivals();
    if server.is_busy() && !jobs.is_running(Slot::Requests) {
        jobs.start(Slot::Requests, RequestsJob);
    }
}

impl Job<Workspace> for RequestsJob {
    fn priority(&self) -> Priority {
        Priority::Shared
    }

    fn step(&mut self, workspace: &mut Workspace, _: Pause) -> Result<JobStatus> {
        let Some(server) = &mut workspace.server else {
            return Ok(JobStatus::Finished);
        };
        server.step(&mut workspace.decoder)?;
        Ok(if server.is_busy() { JobStatus::Unfinished } else { JobStatus::Finished })
    }

    /// A failed pass goes to its clients, so this is a fault of the server itself.
    fn fail(&mut self, workspace: &mut Workspace, error: Error) {
        workspace.shared.alert(error.within("the server has stopped"));
        carry_out(ServerCommand::Stop, workspace);
    }
}
