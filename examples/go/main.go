// Streams a completion through stubs that are generated from the proto.
//
//	buf generate && go mod tidy && go run . -address 127.0.0.1:30001 "Monday, Tuesday, Wednesday,"
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "radixmesh.example/gen/radixmesh/v1"
)

func generate(address, prompt string) error {
	// grpc.NewClient does the same from grpc-go 1.63 on. This also builds with older ones.
	connection, err := grpc.Dial(address, grpc.WithInsecure())
	if err != nil {
		return err
	}
	defer connection.Close()

	// The call's deadline is the request's.
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	stream, err := pb.NewInferenceClient(connection).Generate(ctx, &pb.GenerateRequest{
		Input:    &pb.GenerateRequest_Text{Text: prompt},
		Sampling: &pb.Sampling{Temperature: proto.Float32(0)},
		Stopping: &pb.Stopping{MaxTokens: proto.Uint32(14)},
	})
	if err != nil {
		return err
	}
	for {
		response, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		for _, chunk := range response.GetChunks() {
			for _, delta := range chunk.GetDeltas() {
				fmt.Print(delta.GetText())
			}
		}
		if usage := response.GetUsage(); usage != nil {
			fmt.Printf("\n%d tokens in, %d out\n", usage.GetPrompt(), usage.GetOutput())
		}
	}
}

// reason is the stable code of an error, such as "context_length_exceeded".
func reason(failure *status.Status) string {
	for _, detail := range failure.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			return info.GetReason()
		}
	}
	return failure.Code().String()
}

func main() {
	address := flag.String("address", "127.0.0.1:30001", "the server's gRPC address")
	flag.Parse()
	if err := generate(*address, flag.Arg(0)); err != nil {
		failure := status.Convert(err)
		fmt.Fprintf(os.Stderr, "%s: %s\n", reason(failure), failure.Message())
		os.Exit(1)
	}
}
